"""What a strategy is, and what it is handed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from random import Random
from typing import Annotated

from pydantic import Field

from prefixbench.core.archive import Archive
from prefixbench.core.estimate import message_tokens
from prefixbench.core.messages import Message
from prefixbench.core.requests import Kind, Reply, Request
from prefixbench.strategies.events import EventKind, EventPath

Share = Annotated[float, Field(gt=0, le=1)]


async def _no_model(request: Request, kind: Kind) -> Reply:
    return Reply(error="this Host has no model: pass ask=")


@dataclass
class Host:
    """A strategy's whole view of the world. In a run, the clock and `rng` follow the workload's seed."""

    context_tokens: int = 8192
    ask: Callable[[Request, Kind], Awaitable[Reply]] = _no_model  # a side request, which the arm pays for
    now: Callable[[], datetime] = datetime.now
    rng: Random = field(default_factory=Random)
    count: Callable[[Message], int] = message_tokens
    archive: Archive = field(default_factory=Archive)
    # Records an event: its kind, the path taken, the reason for a fallback, and the tokens freed.
    note: Callable[[EventKind, EventPath, str | None, int], None] = lambda *_: None

    @property
    def reply_tokens(self) -> int:
        """Room for a summary."""
        return min(4096, self.context_tokens // 8)


class Strategy:
    """Turns the history so far into the next request. Each conversation gets its own instance."""

    needs_rendered_tools = False
    needs_second_slot = False
    mends_agent = False  # on a log, it starts from the whole history, not from what the agent really sent
    is_control = False  # it is meant to change nothing
    wraps_others = False  # wherever it is named in `a+b`, it is built around all the other parts

    async def prepare(self, request: Request, host: Host) -> Request:
        """`request` holds the whole history, as the strategies to the left have changed it."""
        return request

    def observe(self, sent: Request, reply: Reply) -> None:
        """Sees what was really sent. In a replay, the reply's message is the script's."""

    def prewarmed(self, sent: Request) -> None:
        """Sees a prompt that `prewarm` has put into the cache during a pause."""

    async def idle(self, host: Host) -> None:
        """Runs during a pause, and is cancelled when the next turn is due."""


class Pipeline(Strategy):
    """Applies its parts from left to right."""

    def __init__(self, *parts: Strategy) -> None:
        self.parts = parts
        self.needs_rendered_tools = any(part.needs_rendered_tools for part in parts)
        self.needs_second_slot = any(part.needs_second_slot for part in parts)
        self.mends_agent = any(part.mends_agent for part in parts)

    async def prepare(self, request: Request, host: Host) -> Request:
        for part in self.parts:
            request = await part.prepare(request, host)
        return request

    def observe(self, sent: Request, reply: Reply) -> None:
        for part in self.parts:
            part.observe(sent, reply)

    def prewarmed(self, sent: Request) -> None:
        for part in self.parts:
            part.prewarmed(sent)

    async def idle(self, host: Host) -> None:
        for part in self.parts:
            await part.idle(host)
