"""Replays measured requests through the scheduler, at the times when they were sent."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from prefixbench.caches.base import Match
from prefixbench.caches.blocks import Blocks
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.prefix import Tokens
from prefixbench.engines.modelling import UNLIMITED_TOKENS
from prefixbench.engines.scheduling import Batching
from prefixbench.simulator.costs import Costs, Work
from prefixbench.simulator.measurements import Timed
from prefixbench.simulator.replica import Replica
from prefixbench.simulator.scheduler import UNKNOWN_TOKEN, Job, Scheduler

Floats = NDArray[np.float64]
BLOCK_TOKENS = 16
CACHED_TOKEN = chr(0)


class _MeasuredHits(Blocks):
    """Gives each prompt the hit that was measured, which is its leading run of `CACHED_TOKEN`."""

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        found = super().match(prompt)  # a preempted request may find more
        measured_tokens = len(prompt) - len(prompt.lstrip(CACHED_TOKEN))
        return replace(found, cached_tokens=max(found.cached_tokens, measured_tokens))


def _job(number: int, timed: Timed) -> Job:
    prompt_tokens = timed.prompt_tokens or 1
    cached_tokens = min(timed.cached_tokens or 0, prompt_tokens - 1)
    prompt = CACHED_TOKEN * cached_tokens + chr(number + 1) * (prompt_tokens - cached_tokens)
    return Job(prompt, UNKNOWN_TOKEN * ((timed.output_tokens or 1) - 1))


def replayed_work(
    requests: Sequence[Timed], batching: Batching, capacity_tokens: int | None, costs: Costs
) -> tuple[Floats, Floats]:
    """Gives, for each request, all that the server computed until its first token, and from there to its last."""
    jobs = [_job(number, timed) for number, timed in enumerate(requests)]
    times_s, works = [0.0], [Work(0, 0, 0, 0)]

    def watch(began_at_s: float, ended_at_s: float, work: Work) -> None:
        times_s.extend((began_at_s, ended_at_s))
        works.extend((works[0], work))

    async def send_all() -> None:
        cache = _MeasuredHits(BLOCK_TOKENS, capacity_tokens or UNLIMITED_TOKENS)
        replica, clock = Replica(Scheduler(cache, batching), costs, watch), asyncio.get_running_loop().time
        async with asyncio.TaskGroup() as tasks:
            for job, timed in zip(jobs, requests, strict=True):
                await asyncio.sleep(timed.sent_s - clock())
                tasks.create_task(replica.serve(job))

    run_loop(send_all(), VirtualLoop)
    totals = np.cumsum(np.array(works, dtype=float), axis=0)

    def work_until(moments_s: list[float]) -> Floats:
        return np.array([np.interp(moments_s, times_s, column) for column in totals.T]).T

    arrivals_s = [timed.sent_s + costs.reading_s(len(job.prompt)) for job, timed in zip(jobs, requests, strict=True)]
    at_first_token = work_until([job.first_token_at_s or 0.0 for job in jobs])
    at_end = work_until([job.ended_at_s or 0.0 for job in jobs])
    return at_first_token - work_until(arrivals_s), at_end - at_first_token
