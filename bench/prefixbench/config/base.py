"""The base of every config section."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from prefixbench.core.errors import unknown


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_mistakes(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            if key not in cls.model_fields:
                raise ValueError(str(unknown("key", key, cls.model_fields)))
            # YAML reads `yes` and `on` as true, which would pass for the number 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"'{key}' is not a switch: give it a value other than {value}.")
        return data
