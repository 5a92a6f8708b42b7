"""Prewarming: during a pause, the part of the next request that is already known is prefilled."""

import copy
from dataclasses import replace
from random import Random

from prefixbench.core.archive import Archive
from prefixbench.core.messages import tool_result, user
from prefixbench.core.requests import Kind, Reply, Request
from prefixbench.strategies.base import Host, Pipeline, Strategy


class _NeedsModelError(Exception):
    """The next request depends on a side request that has not been made."""


async def _no_requests(request: Request, kind: Kind) -> Reply:
    raise _NeedsModelError


class Prewarm(Pipeline):
    """Asks a copy of the other parts what they would send next, and sends that up to the last reply."""

    wraps_others = True

    def __init__(self, *parts: Strategy) -> None:
        super().__init__(*parts)
        self._given = Request(())
        self._last: tuple[Request, Reply] | None = None

    async def prepare(self, request: Request, host: Host) -> Request:
        self._given = request
        return await super().prepare(request, host)

    def observe(self, sent: Request, reply: Reply) -> None:
        super().observe(sent, reply)
        self._last = None if reply.error else (sent, reply)

    async def idle(self, host: Host) -> None:
        await super().idle(host)
        if not self._last:
            return
        sent, reply = self._last
        try:
            guess = await self._guess(reply, host)
        except _NeedsModelError:
            return
        # The reply is left out, as each server renders a request that ends with a reply in its own way.
        end = max((i for i, message in enumerate(guess.messages) if message["role"] == "assistant"), default=0)
        known = list(guess.messages[:end])
        if known and (known != list(sent.messages[:end]) or list(guess.tools) != list(sent.tools)):
            ahead = replace(guess, messages=known).generating(1)
            self.prewarmed(ahead)
            await host.ask(ahead, "prewarm")

    async def _guess(self, reply: Reply, host: Host) -> Request:
        calls = reply.message.get("tool_calls")
        unknown = [tool_result(call["id"], "?") for call in calls] if calls else [user("?")]
        request = replace(self._given, messages=[*self._given.messages, reply.message, *unknown])
        rehearsal = replace(host, ask=_no_requests, rng=Random(0), archive=Archive(), note=lambda *_: None)
        return await copy.deepcopy(Pipeline(*self.parts)).prepare(request, rehearsal)
