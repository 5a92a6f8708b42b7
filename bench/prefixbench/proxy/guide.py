"""What the turns of all conversations share: the strategy, the memory of steps, and the background work."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field

from prefixbench.core.messages import Json
from prefixbench.proxy.journal import Journal
from prefixbench.proxy.steps import Steps
from prefixbench.proxy.upstream import Upstream
from prefixbench.strategies import StrategySpec

ASSUMED_CONTEXT_TOKENS = 131_072


@dataclass
class Guide:
    strategy: StrategySpec
    upstream: Upstream
    journal: Journal
    context_tokens: int | None  # None takes the server's
    steps: Steps = field(default_factory=Steps)
    pauses: set[asyncio.Task[None]] = field(default_factory=set)
    conversation_numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    abandoned: deque[int] = field(default_factory=lambda: deque(maxlen=256))  # the hashes of side requests' prompts
    _has_assumed: bool = False

    async def context_for(self, body: Json, identifying: asyncio.Task[str | None]) -> int:
        if self.context_tokens:
            return self.context_tokens
        if not identifying.done() and not self.upstream.is_slow_to_identify:
            await asyncio.wait([identifying])
        if tokens := self.upstream.context_tokens(str(body.get("model"))):
            return tokens
        if not self._has_assumed:
            self._has_assumed = True
            self.journal.say(
                f"The server does not tell its context size, so {ASSUMED_CONTEXT_TOKENS:,} tokens are assumed: "
                "give --context if that is wrong."
            )
        return ASSUMED_CONTEXT_TOKENS

    def make_way(self) -> None:
        """Stops all background work for a client's request, unless the server runs many requests side by side."""
        if not self.upstream.runs_many_at_once:
            for pause in self.pauses:
                pause.cancel()

    async def close(self) -> None:
        for pause in self.pauses:
            pause.cancel()
        if self.pauses:
            await asyncio.wait(self.pauses)
