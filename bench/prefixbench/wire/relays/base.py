"""What the relays of the three APIs share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from prefixbench.core.messages import Json
from prefixbench.wire.json_bytes import decode, encode
from prefixbench.wire.reader import MISSHAPEN

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)


class Relay(ABC):
    """Hides the calls of tools that the client did not offer, and reports the size of the client's own request.

    An answer that has only hidden calls does not end the reply: the answer of the next round continues it.
    """

    def __init__(self, body: Json, hidden_tools: Collection[str], own_size: Callable[[int], int]) -> None:
        self.body = body  # the client's
        self.hidden_tools = hidden_tools
        self.round = 0
        self.hidden_calls = self.shown_calls = 0
        self._own_size = own_size  # from the size of the prompt that was sent, in tokens
        self._prompt_tokens: int | None = None
        self._output_tokens: dict[int, int] = {}  # by round
        self._is_last_round = False
        self._rest = b""

    @abstractmethod
    def edit_event(self, event: Json) -> bool:
        """Changes an event of a stream in place, and tells whether the client is to get it."""

    @abstractmethod
    def edit_whole(self, answer: Json) -> None:
        """Changes an answer that was not streamed in place, and adds what the earlier rounds said."""

    def begin_round(self, is_last: bool) -> None:
        self.round += 1
        self.hidden_calls, self._is_last_round, self._rest = 0, is_last, b""

    @property
    def goes_on(self) -> bool:
        return self.hidden_calls > 0 and self.shown_calls == 0 and not self._is_last_round

    def hides_call(self, name: object) -> bool:
        """Counts a call, and tells whether it is hidden."""
        if name in self.hidden_tools:
            self.hidden_calls += 1
            return True
        self.shown_calls += 1
        return False

    def feed(self, piece: bytes) -> bytes:
        """Takes a piece of a stream, and gives the bytes for the client. An empty piece ends the stream."""
        events = _EVENT_END.split(self._rest + piece)
        self._rest = events.pop() if piece else b""
        return b"".join(map(self._relayed, events))

    def feed_whole(self, data: bytes) -> bytes:
        try:
            answer = decode(data)
            self.edit_whole(answer)
        except MISSHAPEN:
            return data
        return encode(answer)

    def _relayed(self, raw: bytes) -> bytes:
        data = _DATA.search(raw)
        if data is None or not (self.hidden_tools or b'"usage"' in raw):
            return raw
        if data[1] == b"[DONE]":
            return b"" if self.goes_on else raw
        try:
            event = decode(data[1])
            is_shown = self.edit_event(event)
        except MISSHAPEN:
            return raw
        return raw[: data.start(1)] + encode(event) + raw[data.end(1) :] if is_shown else b""

    def prompt_tokens(self, counted: int) -> int:
        """Gives the prompt size to report. The first round sets it, since later ones hold what the client never saw."""
        if self._prompt_tokens is None or self.round == 1:
            self._prompt_tokens = self._own_size(counted)
        return self._prompt_tokens

    def output_tokens(self, counted: int) -> int:
        self._output_tokens[self.round] = counted
        return sum(self._output_tokens.values())

    def edit_openai_usage(self, usage: Json | None, prompt_field: str, output_field: str) -> None:
        if not usage or not isinstance(usage.get(prompt_field), int):
            return
        usage[prompt_field] = self.prompt_tokens(usage[prompt_field])
        usage[output_field] = self.output_tokens(usage.get(output_field) or 0)
        if "total_tokens" in usage:
            usage["total_tokens"] = usage[prompt_field] + usage[output_field]
        details = usage.get(f"{prompt_field}_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage[prompt_field])
