"""One conversation with a model: its strategy's requests, and a record of each."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from random import Random
from typing import Protocol

from prefixbench.chat import Json, Kind, Message, Reply, Request
from prefixbench.engines.guard import without_paths
from prefixbench.experiment import Arm
from prefixbench.records import Event, Line, Record
from prefixbench.strategies import Host
from prefixbench.strategies.handoff import HEADINGS, laid_out
from prefixbench.truncation import did_not_grow, too_short
from prefixbench.workloads.text import Writer

EPOCH = datetime(2026, 1, 1)


class Backend(Protocol):
    """A live server, or something that stands in for one."""

    @property
    def context(self) -> int: ...

    @property
    def may_truncate(self) -> bool: ...

    async def send(self, request: Request, seat: int | None = None) -> Reply:
        """Requests with the same `seat` are pinned to the same slot."""


class ServerLostError(Exception):
    """The server hung or went away, so the arm cannot go on."""


@dataclass
class Trial:
    """One repeat of an arm, in progress."""

    arm: Arm
    repeat: int
    backend: Backend
    write: Callable[[Line], None]
    started_at: float = field(default_factory=time.perf_counter)

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self.started_at


class Session:
    def __init__(self, trial: Trial, conversation: str, seat: int = 0) -> None:
        self.trial = trial
        self.conversation = conversation
        self.strategy = trial.arm.strategy.build()
        self.turn = 0
        self._seat = seat if trial.arm.load.pin_slots else None
        self._idling = False
        self.has_stand_in = False
        self._last_slot = 0
        self._previous: tuple[Request, int | None] | None = None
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
        due_at = time.perf_counter() + pause_s
        self._idling = True
        try:
            async with asyncio.timeout(pause_s):
                await self.strategy.idle(self.host)
                await asyncio.Future()
        except TimeoutError:
            self._idling = False
        return max(0.0, time.perf_counter() - due_at)

    async def _side_request(self, request: Request, kind: Kind) -> Reply:
        tokens = self.trial.arm.scripted_summary_tokens
        if tokens is None or kind not in ("summary", "estimator"):
            return await self.exchange(request, kind)
        reply = await self.exchange(request.generating(tokens), kind)
        self.has_stand_in |= kind == "summary"
        writer = Writer(f"{self.conversation} {self.turn} summary")
        text = laid_out(*(writer.prose(tokens // len(HEADINGS) - 4) for _ in HEADINGS))
        return replace(reply, message={"role": "assistant", "content": text}, finish_reason="stop", scripted=True)

    def _note(self, kind: str, path: str, reason: str | None, freed_tokens: int) -> None:
        trial = self.trial
        place: Json = {"arm": trial.arm.name, "repeat": trial.repeat, "conversation": self.conversation}
        trial.write(Event(**place, turn=self.turn, kind=kind, path=path, reason=reason, freed_tokens=freed_tokens))

    async def exchange(self, request: Request, kind: Kind, late_s: float = 0) -> Reply:
        trial = self.trial
        sent_s = trial.elapsed_s
        reply = await trial.backend.send(request, self._last_slot + 1 if request.cache == "wrong_slot" else self._seat)
        if kind == "turn":
            self._last_slot = reply.slot or 0
        if trial.backend.may_truncate and not reply.error:
            if too_short(request, reply) or (self._previous and did_not_grow(*self._previous, request, reply)):
                reply.error = f"the server cut the prompt to {reply.prompt_tokens:,} tokens: raise its context"
            self._previous = request, reply.prompt_tokens
        self._record(reply, kind, sent_s, late_s)
        if reply.server_lost:
            raise ServerLostError(reply.error)
        return reply

    def _record(self, reply: Reply, kind: Kind, sent_s: float, late_s: float) -> None:
        arm = self.trial.arm
        holds_turn_up = kind not in ("turn", "probe") and not self._idling
        times = {name: getattr(reply, name) for name in _TIMES}
        times |= {"sent_s": sent_s, "late_s": late_s, "held_s": (reply.total_s or 0.0) if holds_turn_up else 0.0}
        self.trial.write(
            Record(
                arm=arm.name,
                repeat=self.trial.repeat,
                strategy=arm.strategy.name,
                conversation=self.conversation,
                turn=self.turn,
                kind=kind,
                status="error" if reply.error else "ok",
                error=reply.error and without_paths(reply.error),
                prompt_tokens=reply.prompt_tokens,
                cached_tokens=reply.cached_tokens,
                output_tokens=reply.output_tokens,
                slot=reply.slot,
                replica=reply.replica,
                **{name: value and round(value, 6) for name, value in times.items()},
            )
        )


_TIMES = ("ttft_s", "total_s", "first_chunk_s", "queue_s", "prefill_s", "decode_s")
