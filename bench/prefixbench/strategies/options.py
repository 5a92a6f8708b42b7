"""Checks a strategy's options against the parameters of its class."""

import inspect
from typing import Any, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json


def option_types(strategy: type) -> dict[str, Any]:
    """Gives the type of each option, by its name."""
    types: dict[str, Any] = {}
    for name, parameter in inspect.signature(strategy, eval_str=True).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        types[name] = annotation if parameter.default is parameter.empty else NotRequired[annotation]
    return types


def checked_options(name: str, strategy: type, options: Json) -> Json:
    """Gives those of the options that this strategy has, converted to their types."""
    schema: Any = TypedDict("schema", option_types(strategy))  # type: ignore[misc]
    configured: Any = with_config(ConfigDict(arbitrary_types_allowed=True))(schema)
    validator: TypeAdapter[Json] = TypeAdapter(configured)
    try:
        return validator.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        option = first["loc"][0]
        if option not in options:
            raise UserError(f"The strategy {name} needs the option '{option}'.") from None
        raise UserError(f"In option '{option}' of {name}: {first['msg']}.") from None
