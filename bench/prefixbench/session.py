"""One conversation with a model: its strategy's requests, and a record of each."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from random import Random
from typing import Protocol

from prefixbench.chat import Json, Kind, Message, Reply, Request, Route
from prefixbench.experiment import Arm
from prefixbench.guard import without_paths
from prefixbench.prompts import REPLY_FIELDS, packed
from prefixbench.records import Event, Failure, Line, Prompt, Record
from prefixbench.strategies import Host
from prefixbench.strategies.handoff import HEADINGS, laid_out
from prefixbench.text import Writer
from prefixbench.truncation import did_not_grow, too_short

EPOCH = datetime(2026, 1, 1)


class Backend(Protocol):
    """Live servers, or something that stands in for them."""

    @property
    def context(self) -> int: ...

    @property
    def slots(self) -> int | None:
        """None where requests cannot be sent to a slot."""

    @property
    def may_truncate(self) -> bool: ...

    async def send(self, request: Request, route: Route) -> Reply: ...


class ServerLostError(Exception):
    """The server hung or went away, so the arm cannot go on."""


@dataclass
class Trial:
    """One repeat of an arm, in progress."""

    arm: Arm
    repeat: int
    backend: Backend
    write: Callable[[Line], None]
    clock: Callable[[], float] = time.perf_counter
    skips_idle_time: bool = False  # a pause ends with the strategy's work, as nothing else can happen in it
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        self.started_at = self.clock()
        self.place: Json = {"arm": self.arm.name, "repeat": self.repeat}

    @property
    def elapsed_s(self) -> float:
        return self.clock() - self.started_at


class Session:
    def __init__(self, trial: Trial, conversation: str, seat: int | None = None, seats: int = 1) -> None:
        self.trial = trial
        self.conversation = conversation
        self.strategy = trial.arm.strategy.build()
        self.turn = 0
        self.has_stand_in = False
        own_slot = self.strategy.wants_own_slot and seats <= (trial.backend.slots or 0)
        self._seat = seat if trial.arm.load.pin_slots or own_slot else None
        self._due_s: float | None = None  # during a pause
        self._asking = asyncio.Lock()
        self._last_slot = 0
        self._previous: Request | None = None
        self._previous_tokens: int | None = None
        # Clocks and shuffles follow the seed, so that a rerun sends the same bytes.
        seed = f"{trial.arm.workload.seed} {conversation}"
        self._ticks = Random(f"{seed} clock")
        self._now = EPOCH + timedelta(days=self._ticks.uniform(0, 365))
        self.host = Host(trial.backend.context, self._side_request, lambda: self._now, Random(seed), note=self._note)

    async def prepare(self, request: Request) -> Request:
        self._now += timedelta(seconds=self._ticks.uniform(1, 20))
        return await self.strategy.prepare(request, self.host)

    async def send(self, request: Request, scripted: Message | None, kind: Kind = "turn", late_s: float = 0) -> Reply:
        """Sends a prepared request. The strategy sees `scripted` in place of the model's output."""
        reply = await self.exchange(request, kind, late_s)
        self.strategy.observe(request, replace(reply, message=scripted or reply.message))
        return reply

    async def pause(self, pause_s: float) -> float:
        """Lets the strategy work until the next turn is due. Gives how late that turn then is."""
        if pause_s <= 0:
            return 0.0
        due_s = self._due_s = self.trial.elapsed_s + pause_s
        work = asyncio.create_task(self.strategy.idle(self.host))
        try:
            await asyncio.wait([work], timeout=pause_s)
            await self._asking.acquire()  # a request in flight ends at its next token, and is recorded
            self._asking.release()
        finally:
            work.cancel()
            await asyncio.wait([work])
            self._due_s = None
        if not work.cancelled():
            work.result()
        if not self.trial.skips_idle_time:
            await asyncio.sleep(due_s - self.trial.elapsed_s)
        return max(0.0, self.trial.elapsed_s - due_s)

    def _turn_is_due(self) -> bool:
        return self._due_s is not None and self.trial.elapsed_s >= self._due_s

    async def _side_request(self, request: Request, kind: Kind) -> Reply:
        tokens = self.trial.arm.scripted_summary_tokens if kind in ("summary", "estimator") else None
        if self._turn_is_due():
            raise asyncio.CancelledError
        async with self._asking:
            reply = await self.exchange(request.generating(tokens) if tokens else request, kind)
        if reply.abandoned:
            raise asyncio.CancelledError
        if not tokens:
            return reply
        self.has_stand_in |= kind == "summary"
        writer = Writer(f"{self.conversation} {self.turn} summary")
        text = laid_out(*(writer.prose(tokens // len(HEADINGS) - 4) for _ in HEADINGS))
        return replace(reply, message={"role": "assistant", "content": text}, finish_reason="stop", scripted=True)

    def _note(self, kind: str, path: str, reason: str | None, freed_tokens: int) -> None:
        place: Json = {**self.trial.place, "conversation": self.conversation, "turn": self.turn}
        self.trial.write(Event(**place, kind=kind, path=path, reason=reason, freed_tokens=freed_tokens))

    async def exchange(self, request: Request, kind: Kind, late_s: float = 0) -> Reply:
        trial, previous = self.trial, self._previous
        place: Json = {**trial.place, "conversation": self.conversation, "number": next(trial.numbers)}
        trial.write(Prompt(**place, **packed(request, previous)))
        self._previous = request
        seat = self._last_slot + 1 if request.cache == "wrong_slot" else self._seat
        abandon = self._turn_is_due if self._due_s is not None and request.max_tokens > 1 else None
        sent_s = trial.elapsed_s
        reply = await trial.backend.send(request, Route(self.conversation, seat, abandon))
        if kind == "turn":
            self._last_slot = reply.slot or 0
        if trial.backend.may_truncate and not reply.error:
            stuck = previous and did_not_grow(previous, self._previous_tokens, request, reply)
            if stuck or too_short(request, reply):
                reply.error = f"the server cut the prompt to {reply.prompt_tokens:,} tokens: raise its context"
        self._previous_tokens = None if reply.error else reply.prompt_tokens
        self._record(reply, kind, place | {"sent_s": sent_s, "late_s": late_s})
        if reply.server_lost:
            raise ServerLostError(reply.error)
        return reply

    def _record(self, reply: Reply, kind: Kind, fields: Json) -> None:
        background = self._due_s is not None
        fields |= {name: getattr(reply, name) for name in (*REPLY_FIELDS, *_OTHER_FIELDS)}
        if kind not in ("turn", "probe", "side") and not background:
            fields["held_s"] = reply.total_s
        fields = {name: round(value, 6) if isinstance(value, float) else value for name, value in fields.items()}
        if reply.error and self.trial.arm.workload.private and ": " in reply.error:  # a server may quote the request
            self.trial.write(Failure(**self.trial.place, number=fields["number"], error=reply.error))
            reply = replace(reply, error=f"{reply.error.partition(': ')[0]} (see text/failures.jsonl)")
        self.trial.write(
            Record(
                strategy=self.trial.arm.strategy.name,
                turn=self.turn,
                kind=kind,
                status="error" if reply.error else "ok",
                error=reply.error and without_paths(reply.error),
                background=background,
                **fields,
            )
        )


_OTHER_FIELDS = ("total_s", "first_chunk_s", "queue_s", "prefill_s", "decode_s", "abandoned")
