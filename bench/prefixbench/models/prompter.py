"""Renders and tokenises a request as a server would, without one."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cache, lru_cache
from operator import add
from typing import Any, NoReturn, Self

from jinja2 import TemplateError, Undefined
from jinja2.sandbox import SandboxedEnvironment

from prefixbench.core.errors import UserError
from prefixbench.core.estimate import PIECE
from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens, as_tokens
from prefixbench.core.requests import Request
from prefixbench.models import OUR_TEMPLATE, Model
from prefixbench.models.dialects import ATTACHMENT_MARK, Dialect
from prefixbench.models.tokenizer import load_tokenizer, special_token_names

__all__ = ["Dialect", "Prompter"]

Encode = Callable[[list[str]], list[Tokens]]
CHATML_MARKS = ("<|im_start|>", "<|im_end|>")
_SPECIAL = re.compile(r"<\|\w{1,30}\|>")
_WORD = re.compile(rf"{_SPECIAL.pattern}| ?(?:{PIECE.pattern})|\s+")
_CHANGES_ITS_INPUT = re.compile(r"\.(append|extend|insert|pop|remove|clear|update|setdefault|sort|reverse)\(")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEMPLATE_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


@cache
def _missing(key: str) -> Undefined:
    """Most messages lack most keys that a template asks for, so each stand-in is made once."""
    return Undefined(obj={}, name=key)


class _Sandbox(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks a message's key up at once. Jinja would first fail to find an attribute, which is slow."""
        if type(obj) is not dict or attribute in _DICT_ATTRIBUTES:
            return super().getattr(obj, attribute)
        return obj[attribute] if attribute in obj else _missing(attribute)


class Prompter:
    exact = True
    attachment_tokens = 512  # for each image; the true size depends on the model

    def __init__(self, template: str, encode: Encode, marks: Sequence[str], dialect: Dialect, **names: str) -> None:
        self.template, self._encode, self._dialect = template, encode, dialect
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        environment.globals.update(names, raise_exception=_refuse)
        self._copies_input = bool(_CHANGES_ITS_INPUT.search(template))
        self._is_harmony = "<|channel|>" in template and "thinking" in template
        try:
            self._template = environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template))
        except TemplateError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}.") from None
        # No token spans the start of a special one, so the pieces between them tokenise alone.
        patterns = [*map(re.escape, sorted(marks, key=len, reverse=True)), ATTACHMENT_MARK.pattern]
        self._mark = re.compile(f"({'|'.join(patterns)})")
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
    def approximate(cls, template: str | None = None, dialect: Dialect | None = None) -> Self:
        """Needs no model: a word or a few signs stand for a token."""

        def encode(texts: list[str]) -> list[Tokens]:
            return ["".join(map(_word_token, _WORD.findall(text))) for text in texts]

        template = template or OUR_TEMPLATE.read_text(encoding="utf-8")
        marks = list({*CHATML_MARKS, *_SPECIAL.findall(template)})
        prompter = cls(template, encode, marks, dialect or Dialect(), bos_token="", eos_token=CHATML_MARKS[1])
        prompter.exact = False
        return prompter

    def render(self, request: Request, now: datetime | None = None) -> str:
        """`now` is when the request was sent, for a template that writes the date. It is today by default."""
        options = request.options
        messages, tools = list(map(self._dialect.message, request.messages)), self._dialect.tools(request)
        if self._is_harmony:
            messages = list(map(_with_thinking, messages))
        if self._copies_input:  # messages and tools are shared between requests
            messages, tools = deepcopy((messages, tools))
        variables: Json = {key: options[key] for key in ("reasoning_effort", "documents") if key in options}
        variables |= options.get("chat_template_kwargs") or {}
        today = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
        variables |= {"messages": messages, "tools": tools or None, "strftime_now": (now or today).strftime}
        variables["add_generation_prompt"] = options.get("add_generation_prompt", True)
        try:
            return self._template.render(variables)
        except _TEMPLATE_FAULTS as error:
            raise UserError(f"The chat template refuses a request ({error}): use another template.") from None

    def tokens(self, requests: Sequence[Request], times: Sequence[datetime | None] = ()) -> list[Tokens]:
        """Each distinct piece of text is tokenised once, and several at a time."""
        splits = map(self._mark.split, map(self.render, requests, times or [None] * len(requests)))
        prompts = [[parts[0], *map(add, parts[1::2], parts[2::2])] for parts in splits]
        unknown = list({piece for pieces in prompts for piece in pieces if piece not in self._known})
        texts = [ATTACHMENT_MARK.sub("", piece) for piece in unknown]
        for piece, tokens in zip(unknown, self._encode(texts), strict=True):
            attachment = ATTACHMENT_MARK.match(piece)
            self._known[piece] = _word_token(attachment[0]) * self.attachment_tokens + tokens if attachment else tokens
        return ["".join(map(self._known.__getitem__, pieces)) for pieces in prompts]

    def size_attachments(self, request: Request, prompt_tokens: int) -> None:
        """Takes the size of an image from a server's count of a request that has some."""
        attachments = len(ATTACHMENT_MARK.findall(self.render(request)))
        if attachments:
            missing_tokens = prompt_tokens - self.count(request)
            self.attachment_tokens = max(1, self.attachment_tokens + missing_tokens // attachments)
            self._known.clear()

    def count(self, request: Request) -> int:
        return len(self.tokens([request])[0])


@lru_cache(maxsize=1 << 18)
def _word_token(word: str) -> Tokens:
    return chr(zlib.crc32(word.encode(errors="replace")) % 0x100000)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _with_thinking(message: Json) -> Json:
    """gpt-oss reads reasoning as `thinking`, and takes either that or text beside a tool call."""
    if not message.get("reasoning_content"):
        return message
    content = "" if message.get("tool_calls") else message["content"]
    return {**message, "thinking": message["reasoning_content"], "content": content}
