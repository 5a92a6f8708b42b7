"""Renders and tokenises a request as a server would, without one."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from operator import add
from typing import Any, NoReturn, Self

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prefixbench.chat import PIECE, Json, Message, Request
from prefixbench.errors import UserError
from prefixbench.models import OUR_TEMPLATE, Model
from prefixbench.models.tokenizer import load_tokenizer, special_token_names
from prefixbench.prefix import Tokens, as_tokens

Encode = Callable[[list[str]], list[Tokens]]
CHATML_MARKS = ("<|im_start|>", "<|im_end|>")
_WORD = re.compile(rf"<\|im_\w{{3,5}}\|>| ?(?:{PIECE.pattern})|\s+")


@dataclass(frozen=True)
class Dialect:
    """What a server does to a request before its template sees it, and how it loads the tokenizer."""

    parses_arguments: bool = True
    part_separator: str = "\n"
    reads_reasoning_key: bool = True  # `reasoning` counts as `reasoning_content`
    rebuilds_tools: bool = True  # as name, description and parameters, in this order
    missing_description: str | None = None
    obeys_tool_choice: bool = False  # "none" takes the tools out of the prompt
    uses_transformers: bool = False  # which may build another tokenizer than tokenizer.json describes

    def message(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = self.part_separator.join(part["text"] for part in content if "text" in part)
        message = {**message, "content": content}
        if (reasoning := message.pop("reasoning", None)) and self.reads_reasoning_key:
            message["reasoning_content"] = reasoning
        if self.parses_arguments and message.get("tool_calls"):
            message["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in message["tool_calls"]]
        return message

    def tool(self, tool: Json) -> Json:
        function = tool["function"]
        if self.rebuilds_tools:
            description = function.get("description", self.missing_description)
            function = {"name": function["name"], "description": description, "parameters": function.get("parameters")}
        return {"type": "function", "function": function}


class Prompter:
    exact = True

    def __init__(self, template: str, encode: Encode, marks: Sequence[str], dialect: Dialect, **names: str) -> None:
        self.template, self._encode, self._dialect = template, encode, dialect
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(names, raise_exception=_refuse, strftime_now=date.today().strftime)
        try:
            self._template = environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template))
        except TemplateError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}.") from None
        # No token spans the start of a special one, so the pieces between them tokenise alone.
        self._mark = re.compile(f"({'|'.join(map(re.escape, sorted(marks, key=len, reverse=True))) or '(?!)'})")
        self._known: dict[str, Tokens] = {}

    @classmethod
    def of_model(cls, model: Model, template: str, dialect: Dialect) -> Self:
        tokenizer = load_tokenizer(model, dialect.uses_transformers)
        marks = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special and not t.lstrip]
        names = special_token_names(model)

        def encode(texts: list[str]) -> list[Tokens]:
            return [as_tokens(each.ids) for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

        return cls(template, encode, marks, dialect, **names)

    @classmethod
    def approximate(cls, template: str | None = None) -> Self:
        """Needs no model: a word or a few signs stand for a token."""

        def encode(texts: list[str]) -> list[Tokens]:
            return ["".join(map(_word_token, _WORD.findall(text))) for text in texts]

        template = template or OUR_TEMPLATE.read_text(encoding="utf-8")
        prompter = cls(template, encode, CHATML_MARKS, Dialect(), bos_token="", eos_token=CHATML_MARKS[1])
        prompter.exact = False
        return prompter

    def render(self, request: Request) -> str:
        dialect, options = self._dialect, request.options
        tools = [] if dialect.obeys_tool_choice and options.get("tool_choice") == "none" else request.tools
        variables = {key: options[key] for key in ("reasoning_effort",) if key in options}
        variables |= options.get("chat_template_kwargs") or {}
        variables |= {"messages": list(map(dialect.message, request.messages)), "add_generation_prompt": True}
        try:
            return self._template.render(variables | {"tools": list(map(dialect.tool, tools)) or None})
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template refuses a request ({error}): use another template.") from None

    def tokens(self, requests: Sequence[Request]) -> list[Tokens]:
        """Each distinct piece of text is tokenised once, and several at a time."""
        splits = (self._mark.split(self.render(request)) for request in requests)
        prompts = [[parts[0], *map(add, parts[1::2], parts[2::2])] for parts in splits]
        unknown = list({piece for pieces in prompts for piece in pieces if piece not in self._known})
        self._known.update(zip(unknown, self._encode(unknown), strict=True))
        return ["".join(map(self._known.__getitem__, pieces)) for pieces in prompts]

    def count(self, request: Request) -> int:
        return len(self.tokens([request])[0])


@lru_cache(maxsize=1 << 18)
def _word_token(word: str) -> Tokens:
    return chr(zlib.crc32(word.encode(errors="replace")) % 0x100000)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _parsed(function: Json) -> Json:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except ValueError:
        return function
