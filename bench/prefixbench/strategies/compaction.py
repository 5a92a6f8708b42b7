"""What all compactions share: the trigger, the tail, and a history that is replaced whole or not at all."""

import asyncio
from dataclasses import dataclass, field, replace

from pydantic import PositiveInt

from prefixbench.core.estimate import tools_tokens
from prefixbench.core.messages import Message, functions_of, split_system, text_of
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Share, Strategy
from prefixbench.strategies.events import EventKind, EventPath
from prefixbench.strategies.reducers import head_and_tail


@dataclass(frozen=True)
class Outcome:
    history: list[Message] | None  # None leaves it as it was
    path: EventPath
    reason: str | None = None


@dataclass
class Compaction(Strategy):
    threshold: Share = 0.5  # of the context
    tail_tokens: PositiveInt | None = None  # the newest messages, which stay word for word
    at_turns: tuple[int, ...] = ()  # compact on demand before these requests, counted from 0
    _demanded: bool = field(default=False, init=False)
    _turn: int = field(default=-1, init=False)
    _covered: list[Message] = field(default_factory=list, init=False)
    _replacement: list[Message] = field(default_factory=list, init=False)

    def compact_next(self) -> None:
        """The manual trigger."""
        self._demanded = True

    async def prepare(self, request: Request, host: Host) -> Request:
        system, history = split_system(request.messages)
        view = self.view(history)
        self._turn += 1
        tokens = tools_tokens(request.tools) + sum(map(host.count, [*system, *view]))
        if self._demanded or self._turn in self.at_turns or tokens >= self.threshold * host.context_tokens:
            self._demanded = False
            view = await self.attempt(history, view, host)
        return replace(request, messages=[*system, *view])

    def view(self, history: list[Message]) -> list[Message]:
        if history[: len(self._covered)] != self._covered:  # another strategy has rewritten the history
            self._covered, self._replacement = [], []
        return [*self._replacement, *history[len(self._covered) :]]

    async def attempt(self, history: list[Message], view: list[Message], host: Host) -> list[Message]:
        try:
            outcome = await self.compact(view, host)
        except asyncio.CancelledError:
            host.note(EventKind.COMPACTION, EventPath.CANCELLED, None, 0)
            raise
        if outcome is None:
            return view
        shorter = outcome.history or view
        freed_tokens = sum(map(host.count, view)) - sum(map(host.count, shorter))
        host.note(EventKind.COMPACTION, outcome.path, outcome.reason, freed_tokens)
        # The newest message is in every tail, and a strategy to the left may still change it.
        self._covered, self._replacement = history[:-1], shorter[:-1]
        return shorter

    async def compact(self, history: list[Message], host: Host) -> Outcome | None:
        """None when there is nothing to remove."""
        raise NotImplementedError


def tail_start(history: list[Message], host: Host, tokens: int, least_messages: int = 1) -> int:
    """Where the tail begins. It has the newest message, and never parts a call from its results."""
    start, used = len(history), 0
    for index in reversed(range(len(history))):
        used += host.count(history[index])
        if history[index]["role"] != "tool":
            if used > tokens and len(history) - start >= least_messages:
                break
            start = index
    return start if start < len(history) else 0


def with_newest_user(older: list[Message], tail: list[Message]) -> list[Message]:
    """The tail, led by the newest real user message if it has none."""
    if any(message["role"] == "user" for message in tail):
        return tail
    from_user = [message for message in older if is_real_user(message)]
    return [*from_user[-1:], *tail]


SUMMARY_START, SUMMARY_END = "[[earlier conversation, summarised]]", "[[end of summary]]"


def is_summary(message: Message) -> bool:
    return text_of(message).startswith(SUMMARY_START)


def is_real_user(message: Message) -> bool:
    return message["role"] == "user" and not is_summary(message)


def clipped(message: Message, head_chars: int, tail_chars: int, argument_chars: int) -> str:
    """A message as labelled text for a summariser, with its middle cut."""
    calls = (f"\n  CALL {f['name']} {f['arguments'][:argument_chars]}" for f in functions_of(message))
    return f"{message['role'].upper()}: {head_and_tail(text_of(message), head_chars, tail_chars)}{''.join(calls)}"
