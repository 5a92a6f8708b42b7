"""Runs a scheduler on the event loop's clock, which may be a virtual one."""

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple

from prefixbench.simulator.costs import Costs, Work
from prefixbench.simulator.scheduler import Batch, Job, Scheduler


class _Computing(NamedTuple):
    batch: Batch
    began_at_s: float
    timer: asyncio.TimerHandle


class _Caller(NamedTuple):
    ended: asyncio.Future[None]
    at_end: Callable[[], None] | None


class Replica:
    """One simulated server. `watch` is told when each batch began and ended, and what it computed."""

    def __init__(
        self, scheduler: Scheduler, costs: Costs, watch: Callable[[float, float, Work], None] | None = None
    ) -> None:
        self.scheduler, self._costs, self._watch = scheduler, costs, watch
        self._loop = asyncio.get_running_loop()
        self._callers: dict[Job, _Caller] = {}
        self._computing: _Computing | None = None
        self.in_flight = 0

    async def serve(self, job: Job, at_end: Callable[[], None] | None = None) -> None:
        """Returns when the job has ended. `at_end` is called at that moment, before any other request can start."""
        self.in_flight += 1
        reading_s = self._costs.reading_s(len(job.prompt))
        if reading_s:
            await asyncio.sleep(reading_s)
        ended = self._loop.create_future()
        self._callers[job] = _Caller(ended, at_end)
        self.scheduler.add(job)
        if self._computing:
            self._end_after_this_step(self._computing)
        else:
            self._compute(self.scheduler.next_batch(), self._loop.time())
        await ended

    def _compute(self, batch: Batch, began_at_s: float) -> None:
        timer = self._loop.call_at(began_at_s + self._costs.work_s(batch.work()), self._complete)
        self._computing = _Computing(batch, began_at_s, timer)

    def _end_after_this_step(self, computing: _Computing) -> None:
        """A new request does not wait for all the steps that were taken together."""
        batch, began_at_s, timer = computing
        if batch.steps == 1 or timer.when() <= began_at_s:
            return
        done_share = (self._loop.time() - began_at_s) / (timer.when() - began_at_s)
        steps = max(1, math.ceil(done_share * batch.steps))
        if steps < batch.steps:
            timer.cancel()
            batch.steps = steps
            self._compute(batch, began_at_s)

    def _complete(self) -> None:
        assert self._computing
        batch, began_at_s, _ = self._computing
        now_s, self._computing = self._loop.time(), None
        if self._watch:
            self._watch(began_at_s, now_s, batch.work())
        try:
            for job in self.scheduler.complete(batch, now_s):
                self._end(job)
            if self.scheduler.jobs:
                self._compute(self.scheduler.next_batch(), now_s)
        except Exception as error:  # the loop would only log it, and the callers would wait for ever
            for caller in self._callers.values():
                if not caller.ended.done():
                    caller.ended.set_exception(error)

    def _end(self, job: Job) -> None:
        self.in_flight -= 1
        caller = self._callers[job]
        if caller.at_end:
            caller.at_end()
        del self._callers[job]
        if not caller.ended.cancelled():
            caller.ended.set_result(None)
