"""keepwarm's compaction: one large step, taken in the last pause before it would be needed."""

import asyncio
import re
from dataclasses import dataclass, field
from enum import Enum, auto

from prefixbench.core.archive import RECOVERY, Archive
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Message, split_system, text_of, user, with_text, without_reasoning
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host
from prefixbench.strategies.compaction import Outcome, tail_start
from prefixbench.strategies.events import EventPath, Fault
from prefixbench.strategies.warm_compaction import WarmCompaction

GROWTH_MARGIN = 1.25
LEAST_FREED_SHARE = 0.35  # of the history; a smaller step would soon be followed by another rewrite
_KEY = re.compile(r'key "(\w+)"\.\]\Z')


class Awaited(Enum):
    """Whom a pause waits for."""

    TOOL = auto()
    USER = auto()


@dataclass
class IdleCompaction(WarmCompaction):
    """Old tool results go to the archive. Only where that frees too little does the model write a handoff."""

    _history: list[Message] = field(default_factory=list, init=False)
    _tokens: int = field(default=0, init=False)
    _tokens_at_pause: int | None = field(default=None, init=False)
    _most_growth_tokens: int = field(default=0, init=False)  # from one pause to the next
    _awaited: Awaited | None = field(default=None, init=False)  # set during a pause
    _too_short: set[Awaited] = field(default_factory=set, init=False)  # whose pauses have cut a handoff off

    async def prepare(self, request: Request, host: Host) -> Request:
        self._history = split_system(request.messages)[1]
        request = await super().prepare(request, host)
        self._tokens = request_tokens(request)
        return request

    async def idle(self, host: Host) -> None:
        if self._capture is None or self._capture.shown is not self._shown:
            return
        awaited = Awaited.TOOL if self._capture.reply.message.get("tool_calls") else Awaited.USER
        growth = self._tokens - (self._tokens_at_pause or self._tokens)
        self._tokens_at_pause = self._tokens
        self._most_growth_tokens = max(self._most_growth_tokens, growth)
        if self._tokens + GROWTH_MARGIN * self._most_growth_tokens < self.threshold * host.context_tokens:
            return
        self._awaited = awaited
        try:
            shorter = await self.attempt(self._history, self._shown, host)
        except asyncio.CancelledError:
            self._too_short.add(awaited)
            raise
        finally:
            self._awaited = None
        self._tokens_at_pause -= sum(map(host.count, self._shown)) - sum(map(host.count, shorter))

    def _tail_budget(self, host: Host) -> int:
        budget = super()._tail_budget(host)
        return budget if self.tail_tokens else budget // 2  # a shorter tail makes a larger step

    async def compact(self, history: list[Message], host: Host) -> Outcome | None:
        start = tail_start(history, host, self._tail_budget(host))
        shorter = [*(_archived(message, host) for message in history[:start]), *history[start:]]
        tokens = sum(map(host.count, history))
        if tokens - sum(map(host.count, shorter)) >= LEAST_FREED_SHARE * tokens:
            return Outcome(shorter, EventPath.ARCHIVED)
        # Ahead of need, a handoff is written only if it pays, and if such pauses have not cut one off before.
        pays = sum(map(host.count, history[:start])) - host.reply_tokens / 2 >= LEAST_FREED_SHARE * tokens
        if self._awaited and (self._awaited in self._too_short or not pays):
            return None
        return await super().compact(history, host)

    def _warm_request(self, history: list[Message], instruction: str, host: Host) -> Request | Fault:
        if self._capture is None or history is not self._capture.shown:
            return super()._warm_request(history, instruction, host)
        # In a pause, the last reply may be a call with no result yet, so the note covers what came before it.
        sent, reply = self._capture.sent, self._capture.reply
        *earlier, last = sent.messages
        ending = [with_text(last, after=f"\n\n{instruction}")] if last["role"] == "user" else [last, user(instruction)]
        return self._fitting(sent, reply, [*earlier, *ending], host)


def _archived(message: Message, host: Host) -> Message:
    text = text_of(message)
    if message["role"] != "tool":
        return without_reasoning(message)
    shortened = _KEY.search(text[-40:])
    key = shortened[1] if shortened and shortened[1] in host.archive else Archive().put(text)
    stub = f'[Removed: call {RECOVERY} with key "{key}".]'
    if len(stub) >= len(text):
        return message
    host.archive.setdefault(key, text)
    return {**message, "content": stub}
