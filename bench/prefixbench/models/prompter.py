"""Renders and tokenises a request as a server would, without one."""

import json
import re
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from prefixbench.chat import Json, Message, Request, text_of
from prefixbench.errors import UserError
from prefixbench.models import Model


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Prompter:
    def __init__(self, model: Model, template: str, parses_arguments: bool = True) -> None:
        self._parses_arguments = parses_arguments
        self.tokenizer = Tokenizer.from_file(str(model.path / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=date.today().strftime)
        for key, token in model.read("tokenizer_config.json").items():
            if key in ("bos_token", "eos_token"):
                environment.globals[key] = token["content"] if isinstance(token, dict) else token or ""
        try:
            self._template = environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template))
        except TemplateError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}.") from None
        added = self.tokenizer.get_added_tokens_decoder().values()
        marks = sorted((t.content for t in added if t.special and not t.lstrip), key=len, reverse=True)
        # No token spans the start of a special one, so the pieces between them tokenise alone.
        self._before_mark = re.compile(f"(?={'|'.join(map(re.escape, marks)) or '(?!)'})")
        self._counts: dict[str, int] = {}

    def render(self, request: Request) -> str:
        messages = [_normalised(message, self._parses_arguments) for message in request.messages]
        try:
            return self._template.render(
                messages=messages, tools=list(request.tools) or None, add_generation_prompt=True
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template refuses a request ({error}): use another template.") from None

    def count(self, request: Request) -> int:
        pieces = self._before_mark.split(self.render(request))
        for piece in pieces:
            if piece not in self._counts:
                self._counts[piece] = len(self.tokenizer.encode(piece, add_special_tokens=False))
        return sum(self._counts[piece] for piece in pieces)


def _normalised(message: Message, parses_arguments: bool) -> Message:
    """Servers hand templates the content as a string, and call arguments as an object."""
    message = {**message, "content": text_of(message)}
    if parses_arguments and message.get("tool_calls"):
        message["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in message["tool_calls"]]
    return message


def _parsed(function: Json) -> Json:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except ValueError:
        return function
