"""A client's request in one of the three APIs."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import cached_property

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api
from prefixbench.proxy.exchange import Exchange, Outcome, read_body
from prefixbench.proxy.journal import Entry, Journal
from prefixbench.proxy.log_line import conversation_id
from prefixbench.proxy.passage import Passage


@dataclass
class ModelCall:
    api: Api
    passage: Passage
    identifying: asyncio.Task[str | None]  # gives the kind of server
    extra_body: Json
    came_at: float = field(default_factory=time.perf_counter)

    @cached_property
    def body(self) -> Json | None:
        """The body with the proxy's extra fields, or None if it is no JSON object. It is read only when needed."""
        body = read_body(self.passage.data, self.passage.request.headers)
        return None if body is None else body | self.extra_body

    @property
    def unchanged_body(self) -> Json | None:
        """What to send when no strategy changes the request. None stands for the client's own bytes."""
        return self.body if self.extra_body else None

    @property
    def session(self) -> str | None:
        return conversation_id(self.passage.request.headers, self.body or {})

    async def pass_through(self, journal: Journal, fault: str | None = None) -> None:
        exchange = Exchange(self.api)
        try:
            await self.passage.carry(self.unchanged_body, exchange)
        finally:  # also when the client has left, which cancels this and closes the upstream connection
            outcome = Outcome("turn", exchange.finish(), exchange.stream.sent_at, fault=fault)
            journal.write(Entry(exchange, outcome, self.session, self.body), self.identifying)
