"""Gives the ledger the tokens of a request, from a server or from a chat template."""

import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta

from prefixbench.core.causes import Cause, Detail
from prefixbench.core.differences import NAMESPACE_OPTIONS, Difference, Part
from prefixbench.core.errors import UserError
from prefixbench.core.estimate import message_tokens, request_tokens
from prefixbench.core.messages import Message, user
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Call, Request
from prefixbench.core.similarity import excerpts
from prefixbench.models.prompter import Prompter

Tokenise = Callable[[Sequence[Request]], Awaitable[list[Tokens]]]
UNIX_TIMES_S = (1e8, 1e11)  # smaller times count from the start of a run
_STUB = user("x")
_KEEPS_REASONING = {
    "preserve_thinking": Detail.TEMPLATE_HAS_PRESERVE_THINKING,
    "clear_thinking": Detail.TEMPLATE_HAS_CLEAR_THINKING,
}


def local_time(call: Call) -> datetime | None:
    """Returns the time on the wall when a logged call was sent. Where the log gives no zone, it is UTC."""
    if call.sent_s is None or not UNIX_TIMES_S[0] < call.sent_s < UNIX_TIMES_S[1]:
        return None
    return datetime.fromtimestamp(call.sent_s, UTC) + timedelta(seconds=call.utc_offset_s or 0)


class Renderer:
    def __init__(self, prompter: Prompter | None, tokenise: Tokenise | None, obeys_salt: bool) -> None:
        self.approximate = not (tokenise or (prompter and prompter.exact))
        self._prompter = prompter or (None if tokenise else Prompter.approximate())
        self._server_tokens = tokenise
        self._namespace_options = [key for key in NAMESPACE_OPTIONS if obeys_salt or key != "cache_salt"]
        self.stub_tokens = 0  # the size of a prompt with no text to speak of
        self.closer: Tokens = ""  # the token that ends a message

    async def start(self) -> None:
        one, other = await self.tokens([Request([_STUB]), Request([user("y")])], [None, None])
        self.stub_tokens = len(one)
        self.closer = other[len(other) - common_prefix(one[::-1], other[::-1]) :][:1]

    async def tokens(self, requests: Sequence[Request], times: Sequence[datetime | None]) -> list[Tokens]:
        """Raises UserError if any of the requests is refused."""
        if self._server_tokens:
            prompts = await self._server_tokens(requests)
        else:
            prompts = self._prompter.tokens(requests, times) if self._prompter else []
        if not all(prompts):
            raise UserError("The chat template makes an empty prompt of a request: use another template.")
        return list(map(self._in_namespace, requests, prompts))

    def _in_namespace(self, request: Request, tokens: Tokens) -> Tokens:
        """Gives each salt or adapter a first token of its own, so that it shares no prefix with the others."""
        namespace = [request.options.get(key) for key in self._namespace_options]
        if not any(namespace):
            return tokens
        return chr(zlib.crc32(ascii(namespace).encode()) % 0x100000) + tokens[1:]

    async def tokens_if_accepted(self, request: Request, time: datetime | None) -> Tokens | None:
        try:
            return (await self.tokens([request], [time]))[0]
        except UserError:
            return None

    async def size(self, messages: list[Message], request: Request, prompt_tokens: int) -> float:
        """Counts the tokens that these messages add to the request's prompt."""
        if not messages:
            return 0
        late: list[Message] = [{**m, "role": "user"} if m["role"] in ("system", "developer") else m for m in messages]
        if alone := await self.tokens_if_accepted(Request([_STUB, *late], options=request.options), None):
            return len(alone) - self.stub_tokens
        return prompt_tokens * sum(map(message_tokens, messages)) / request_tokens(request)

    def template_difference(self, previous: Call, call: Call, kept_tokens: int) -> Difference:
        """Says what the template did to a prompt whose messages only grew."""
        if not self._prompter:
            return by_template(f"rewrites the prompt from token {kept_tokens:,}")
        before = self._prompter.render(previous.request, local_time(previous))
        after = self._prompter.render(call.request, local_time(call))
        texts, start = excerpts(before, after), common_prefix(before, after)
        if not self._prompter.render(previous.request, local_time(call)).startswith(before[: start + 1]):
            return by_template("writes the date or time into the prompt", Detail.TEMPLATE_DATE, texts)
        lost, names = before[start:], [tool["function"]["name"] for tool in call.request.tools[:1]]
        if any(f'"{name}"' in lost[:600] and "parameters" in lost[:2000] for name in names):
            return by_template("moves the tools", Detail.TEMPLATE_MOVES_TOOLS, texts)
        if not re.search(r"think|analysis|thought", before[max(0, start - 12) : start + 40]):
            return by_template("rewrites earlier text", None, texts)
        for option, detail in _KEEPS_REASONING.items():
            is_set = option in (call.request.options.get("chat_template_kwargs") or {})
            if option in self._prompter.template and not is_set:
                return by_template(f"drops earlier reasoning (see its option {option})", detail, texts)
        return by_template("drops earlier reasoning", Detail.TEMPLATE_DROPS_REASONING, texts)


def by_template(what: str, detail: Detail | None = None, texts: tuple[str, str] = ("", "")) -> Difference:
    return Difference(Cause.TEMPLATE, Part.RENDERING, f"the template {what}", *texts, detail=detail)
