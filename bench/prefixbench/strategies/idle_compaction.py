"""keepwarm's compaction: the warm handoff is written in the last pause before it would be needed."""

import asyncio
from dataclasses import dataclass, field

from prefixbench.chat import Message, Request, request_tokens, split_system, user, with_text
from prefixbench.strategies.base import Host
from prefixbench.strategies.warm_compaction import WarmCompaction

GROWTH_MARGIN = 1.25


@dataclass
class IdleCompaction(WarmCompaction):
    """Where pauses prove too short, it is warm compaction."""

    wants_own_slot = True
    _history: list[Message] = field(default_factory=list, init=False)
    _tokens: int = field(default=0, init=False)
    _tokens_at_pause: int | None = field(default=None, init=False)
    _most_growth_tokens: int = field(default=0, init=False)  # from one usable pause to the next
    _too_short: set[str] = field(default_factory=set, init=False)  # whose pauses have cut a handoff off

    async def prepare(self, request: Request, host: Host) -> Request:
        self._history = split_system(request.messages)[1]
        request = await super().prepare(request, host)
        self._tokens = request_tokens(request)
        return request

    async def idle(self, host: Host) -> None:
        if self._capture is None or self._capture[0] is not self._shown:
            return
        awaited = "tool" if self._capture[2].message.get("tool_calls") else "user"
        if awaited in self._too_short:
            return
        growth = self._tokens - (self._tokens_at_pause or self._tokens)
        self._tokens_at_pause, self._most_growth_tokens = self._tokens, max(self._most_growth_tokens, growth)
        if self._tokens + GROWTH_MARGIN * self._most_growth_tokens < self.threshold * host.context_tokens:
            return
        try:
            shorter = await self.attempt(self._history, self._shown, host)
        except asyncio.CancelledError:
            self._too_short.add(awaited)
            raise
        self._tokens_at_pause -= sum(map(host.count, self._shown)) - sum(map(host.count, shorter))

    def _warm_request(self, history: list[Message], instruction: str, host: Host) -> Request | str:
        if self._capture is None or history is not self._capture[0]:
            return super()._warm_request(history, instruction, host)
        # In a pause, the last reply may be a call with no result yet, so the note covers what came before it.
        _, sent, reply = self._capture
        *earlier, last = sent.messages
        ending = [with_text(last, after=f"\n\n{instruction}")] if last["role"] == "user" else [last, user(instruction)]
        return self._fitting(sent, reply, [*earlier, *ending], host)
