"""A pass: one repeat of one arm, while it runs."""

import copy
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from prefixbench.core.errors import RunError
from prefixbench.core.messages import Json
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.results.lines import Checkpoint, Line, PassResult, Progress
from prefixbench.results.prompts import calls_of
from prefixbench.results.rounds import resent_openings
from prefixbench.runner.experiment import Arm
from prefixbench.runner.tally import Tally


class Backend(Protocol):
    """Live servers, or something that stands in for them."""

    @property
    def context(self) -> int: ...

    @property
    def block_tokens(self) -> int | None: ...

    @property
    def may_truncate(self) -> bool: ...

    async def send(self, request: Request, route: Route) -> Reply: ...


class Stopwatch:
    """Counts an arm's own time, and stands still while other arms run."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._counted_s = 0.0
        self._started_at: float | None = None

    @property
    def elapsed_s(self) -> float:
        running_s = 0.0 if self._started_at is None else self._clock() - self._started_at
        return self._counted_s + running_s

    def start(self) -> None:
        self._started_at = self._clock()

    def stop(self) -> None:
        self._counted_s, self._started_at = self.elapsed_s, None

    def adjust(self, by_s: float) -> None:
        self._counted_s += by_s


class Pass:
    backend: Backend  # set for each round

    def __init__(
        self, arm: Arm, repeat: int, write: Callable[[Line], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.arm, self.repeat = arm, repeat
        self.place: Json = {"arm": arm.name, "repeat": repeat}
        self.result = PassResult(arm=arm.name, repeat=repeat, acted=False)
        self.tally = Tally(write)
        self.write = self.tally.add
        self.stopwatch = Stopwatch(clock)
        self.numbers = itertools.count()
        self.round = 0
        self.openings: list[tuple[Request, Route]] = []  # the first requests of the latest conversations
        self.is_timed = True
        self.has_model = True  # which can be asked for facts
        self.on_turn: Callable[[], None] = lambda: None
        self.between_turns: Callable[[], Awaitable[None]] | None = None  # work that must not overlap with a request
        self.skips_idle_time = False  # a pause ends with the strategy's work, as nothing else can happen in it

    @property
    def elapsed_s(self) -> float:
        return self.stopwatch.elapsed_s

    def save_checkpoint(self) -> None:
        """Marks the end of a round, so that an interruption loses no more than the round in progress."""
        is_sound = self.result.status == "ok" and not self.tally.failed
        if is_sound and self.round + 1 < self.result.rounds:
            so_far = msgspec.structs.replace(self.result, duration_s=self.elapsed_s)
            self.write(Checkpoint(**self.place, rounds_done=self.round + 1, result=copy.deepcopy(so_far)))

    def resume(self, progress: Progress | None) -> None:
        if progress is None:
            return
        self.result = progress.checkpoint.result
        self.stopwatch.adjust(self.result.duration_s or 0.0)
        self.numbers = itertools.count(len(progress.records))
        for line in (*progress.prompts, *progress.records):
            self.tally.count(line)
        slot = 0 if self.arm.load.pin_slots else None
        for record, call in calls_of(progress.prompts, progress.records):
            if record.kind == "turn" and record.turn == 0 and self.arm.workload.kind != "command":
                self.add_opening(call.request, Route(record.conversation, slot))

    def warn(self, warning: str) -> None:
        if warning not in self.result.warnings:
            self.result.warnings.append(warning)

    def add_opening(self, request: Request, route: Route) -> None:
        self.openings = resent_openings([*self.openings, (request.generating(1), route)])

    async def after_turn(self) -> None:
        self.on_turn()
        if self.between_turns:
            await self.between_turns()

    async def resend_openings(self) -> None:
        """Puts back the start that this arm's conversations share. That is neither timed nor counted."""
        if not self.arm.server.caching:
            return
        for request, route in self.openings:
            reply = await self.backend.send(request, route)
            if reply.error:  # its text may quote the prompt
                raise RunError(f"An earlier request failed when sent again ({reply.error.partition(':')[0]}).")
            self.tally.count_cached(reply.cached_tokens)
