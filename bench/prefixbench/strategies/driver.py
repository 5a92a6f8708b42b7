"""Drives one strategy through one conversation: before each request, after each reply, and in each pause."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from prefixbench.core.messages import same_json
from prefixbench.core.requests import Kind, Reply, Request
from prefixbench.strategies.base import Host, Pipeline, Strategy
from prefixbench.strategies.warm_compaction import WarmCompaction


class Driver:
    """Owns a strategy's life. It knows nothing of arms or run folders, so a replay and a proxy can both use it.

    The caller's `host.ask` sends a side request. During a pause, it should close a request once `turn_is_due`.
    """

    def __init__(self, strategy: Strategy, host: Host) -> None:
        self.strategy = strategy
        self.host = replace(host, ask=self._ask)
        self.has_acted = False  # the strategy has changed a request, or sent one of its own
        self.turn_is_due = False  # the pause is over, and its work must stop
        self._send_side_request: Callable[[Request, Kind], Awaitable[Reply]] = host.ask
        self._idle_work: asyncio.Task[None] | None = None
        self._asking = asyncio.Lock()
        self._compute_s = 0.0

    @property
    def is_paused(self) -> bool:
        return self._idle_work is not None

    async def prepare(self, request: Request) -> Request:
        """Gives the request to send in place of the agent's."""
        began_at = time.perf_counter()
        prepared = await self.strategy.prepare(request, self.host)
        self._compute_s += time.perf_counter() - began_at
        if not self.has_acted:
            self.has_acted = differ(request, prepared)
        return prepared

    def observe(self, sent: Request, reply: Reply) -> None:
        began_at = time.perf_counter()
        self.strategy.observe(sent, reply)
        self._compute_s += time.perf_counter() - began_at

    def take_compute_s(self) -> float:
        """Gives the time for which the strategy's own code has held the agent up, since the last call."""
        compute_s, self._compute_s = self._compute_s, 0.0
        return max(0.0, compute_s)

    def begin_pause(self) -> asyncio.Task[None]:
        """Lets the strategy work in the background until `end_pause`. Gives that work, which a proxy cancels."""
        self._idle_work = asyncio.create_task(self.strategy.idle(self.host))
        return self._idle_work

    async def end_pause(self) -> None:
        """Stops the background work. A side request in flight first ends at its next token, so that it is recorded."""
        work = self._idle_work
        if work is None:
            return
        self.turn_is_due = True
        try:
            async with self._asking:
                pass
        finally:
            work.cancel()
            await asyncio.wait([work])
            self._idle_work, self.turn_is_due = None, False
        if not work.cancelled():
            work.result()  # raises what the strategy raised

    async def _ask(self, request: Request, kind: Kind) -> Reply:
        if self.turn_is_due:
            raise asyncio.CancelledError
        self.has_acted = True
        async with self._asking:
            began_at = time.perf_counter()
            reply = await self._send_side_request(request, kind)
            if not self.is_paused:  # it ran inside `prepare`, and is timed as a request
                self._compute_s -= time.perf_counter() - began_at
        if reply.abandoned:
            raise asyncio.CancelledError
        return reply


def respell_reply(strategy: Strategy, sent: Request, echoed: Reply) -> None:
    """Shows the last reply as a live client sent it back, to the strategies that look for it in the history."""
    if isinstance(strategy, Pipeline):
        for part in strategy.parts:
            respell_reply(part, sent, echoed)
    elif isinstance(strategy, WarmCompaction):
        strategy.observe(sent, echoed)


def differ(given: Request, prepared: Request) -> bool:
    """Tells whether a strategy has changed anything that shapes the prompt."""
    if list(given.messages) != list(prepared.messages) or given.options != prepared.options:
        return True
    return given.tools is not prepared.tools and not same_json(given.tools, prepared.tools)
