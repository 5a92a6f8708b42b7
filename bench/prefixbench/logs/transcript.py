"""A history that turns into calls."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from prefixbench.core.estimate import estimate_tokens, request_tokens
from prefixbench.core.messages import Json, Message, reasoning_of, text_of, with_text
from prefixbench.core.requests import Call, Reply, Request
from prefixbench.core.writer import Writer
from prefixbench.logs.base import Log, seconds_of, with_usage

LEAST_STAND_IN_TOKENS = 300
MOST_STAND_IN_TOKENS = 100_000


class Transcript:
    """A history in which each assistant message is one call."""

    def __init__(self, log: Log, name: str, tools: Iterable[Json] = ()) -> None:
        self.log, self.id, self.tools = log, log.unique(name), tuple(tools)
        self.history: list[Message] = []
        self.calls: list[Call] = []
        self.pause_s: float | None = None
        self._time_s: float | None = None

    def add(self, message: Message, time: Any = None) -> None:
        """A message that no call of this log wrote."""
        self.history.append(message)
        self.advance(time)

    def advance(self, time: Any) -> None:
        if (time_s := seconds_of(time)) is not None:
            self._time_s = max(time_s, self._time_s or time_s)

    def take(self, message: Message, time: Any = None, usage: Any = None) -> Call | None:
        """Adds any message, and gives the call that it begins. Assistant messages in a row are one reply."""
        if message["role"] != "assistant":
            self.add(message, time)
        elif self.calls and self.history and self.history[-1] is self.calls[-1].reply.message:
            self.extend(self.calls[-1], message, time, usage)
        else:
            return self.begin_call(message, time, usage)
        return None

    def begin_call(self, message: Message, time: Any, usage: Any) -> Call | None:
        if not self.history:
            self.log.counts["A reply has no message before it, so it is history but not a call"] += 1
            self.add(message, time)
            return None
        request, reply = Request(tuple(self.history), self.tools), Reply({"role": "assistant", "content": ""})
        sent_s = self._time_s or seconds_of(time)
        call = Call(self.id, request, reply, sent_s, pause_s=self.pause_s, server=self.log.server)
        self.extend(call, message, time, usage)
        self.history.append(reply.message)
        self.calls.append(call)
        self.log.calls.append(call)
        self.pause_s = None
        return call

    def extend(self, call: Call, more: Message, time: Any, usage: Any) -> None:
        """Adds to a reply that is logged in several pieces."""
        if usage:
            with_usage(call.reply, usage)
        message = call.reply.message
        joined = more.copy()
        if "tool_calls" in more:
            joined["tool_calls"] = [*message.get("tool_calls", ()), *more["tool_calls"]]
        if "content" in more and message.get("content"):
            joined["content"] = "\n".join(filter(None, [text_of(message), text_of(more)]))
        if "reasoning_content" in more and message.get("reasoning_content"):
            joined["reasoning_content"] = "\n".join(filter(None, [reasoning_of(message), more["reasoning_content"]]))
        message |= joined
        self.advance(time)
        if self._time_s is not None and call.sent_s is not None:
            call.reply.total_s = self._time_s - call.sent_s

    def add_stand_in(self, kind: str) -> None:
        """Makes up for a system prompt and tools that the log lacks, by the first call that has a count."""
        first = next((call for call in self.calls if call.reply.prompt_tokens), None)
        missing = (first.reply.prompt_tokens or 0) - request_tokens(first.request) if first else 0
        if missing < LEAST_STAND_IN_TOKENS:
            return
        self.log.counts["A stand-in, sized from recorded usage, replaces a missing system prompt and tools"] += 1
        text = _stand_in(kind, min(missing, MOST_STAND_IN_TOKENS))
        tops: dict[str, Message] = {}
        for call in self.calls:
            messages = list(call.request.messages)
            own = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            top = tops.setdefault(text_of(own), with_text(own, after=text))
            call.request = replace(call.request, messages=(top, *messages))


@lru_cache(maxsize=256)
def _stand_in(kind: str, tokens: int) -> str:
    """Stand-ins of one kind begin alike, as the real prompts do."""
    writer, sentences = Writer(f"{kind} stand-in"), []
    while tokens > 0:
        sentences.append(writer.sentence())
        tokens -= estimate_tokens.__wrapped__(sentences[-1])
    return " ".join(sentences)
