"""Lets some agents compete for a simulated server."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import countOf
from random import Random

from prefixbench.config.load import LoadConfig
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.prefix import Tokens
from prefixbench.planner.agents import Step
from prefixbench.simulator.costs import Costs
from prefixbench.simulator.replica import Replica
from prefixbench.simulator.routing import Router
from prefixbench.simulator.scheduler import Job, Scheduler

LONGEST_RANDOM_PAUSE_S = 10  # untimed steps take next to no time, so only the order follows from it


@dataclass
class Tally:
    """The tokens of one conversation without its first turn, which misses however much room there is."""

    later_prompt_tokens: int = 0
    later_missed_tokens: int = 0


@dataclass
class Outcome:
    conversations: dict[int, Tally]
    prompt_tokens: int = 0
    cached_tokens: int = 0
    later_missed_tokens: int = 0
    ttfts_s: list[float] = field(default_factory=list)

    @property
    def cached_pct(self) -> float:
        return 100 * self.cached_tokens / self.prompt_tokens

    @property
    def uncached_tokens(self) -> float:
        """Gives the mean for one conversation."""
        return (self.prompt_tokens - self.cached_tokens) / len(self.conversations)

    def count(self, number: int, step: Step, job: Job, sent_at_s: float) -> None:
        cached_tokens = job.cached_tokens or 0
        self.prompt_tokens += len(job.prompt)
        self.cached_tokens += cached_tokens
        if step.turn:
            self.later_missed_tokens += len(job.prompt) - cached_tokens
            tally = self.conversations[number]
            tally.later_prompt_tokens += len(job.prompt)
            tally.later_missed_tokens += len(job.prompt) - cached_tokens
        self.ttfts_s.append((job.first_token_at_s or 0.0) - sent_at_s)


class BusyRouter(Router):
    """Routes agents that take turns as if they were all at work.

    Real turns would leave every replica idle, and fall in step with round robin.
    """

    def __init__(self, replicas: Sequence[Replica], routing: str) -> None:
        super().__init__(replicas, routing)
        self._count, self._chance = len(replicas), Random(0) if routing == "round_robin" else None
        self._places: dict[str, int] = {}

    def loads(self) -> list[int]:
        return [countOf(self._places.values(), replica) for replica in range(self._count)]

    def end(self, conversation: str) -> None:
        del self._places[conversation]

    def choose(self, conversation: str, prompt: Tokens) -> int:
        chosen = self._chance.randrange(self._count) if self._chance else super().choose(conversation, prompt)
        self._places[conversation] = chosen
        return chosen


def compete(
    conversations: Sequence[Sequence[Step]],
    load: LoadConfig,
    schedulers: Sequence[Scheduler],
    router_of: Callable[[Sequence[Replica]], Router],
    costs: Costs,
    is_unordered: bool = False,
    most_missed_tokens: float = math.inf,
) -> Outcome:
    """Each of `load.concurrency` agents begins the next conversation when its last has ended, as in `run`.

    `is_unordered` puts seeded random pauses before all turns, in place of the load's. The agents give up once their
    later turns have missed more than `most_missed_tokens`.
    """
    outcome = Outcome({number: Tally() for number in range(len(conversations))})

    async def play_all() -> None:
        replicas = [Replica(scheduler, costs) for scheduler in schedulers]
        router, clock = router_of(replicas), asyncio.get_running_loop().time
        turn_lock = asyncio.Lock() if load.one_at_a_time and not is_unordered else nullcontext()

        async def agent(slot: int | None, unplayed: Iterator[int]) -> None:
            for number in unplayed:
                prompt, turn, chance = "", None, Random(number)
                for step in conversations[number]:
                    if is_unordered and step.turn != turn:
                        await asyncio.sleep(chance.uniform(0, LONGEST_RANDOM_PAUSE_S))
                    elif step.turn and step.turn != turn and load.pause(step.pause_s):
                        await asyncio.sleep(load.pause(step.pause_s))
                    prompt, turn = prompt[: step.kept_tokens] + step.added, step.turn
                    async with turn_lock:
                        job, sent_at_s = Job(prompt, step.output, slot), clock()
                        await replicas[router.choose(str(number), prompt)].serve(job)
                    outcome.count(number, step, job, sent_at_s)
                    if outcome.later_missed_tokens > most_missed_tokens:
                        return
                router.end(str(number))

        unplayed = iter(range(len(conversations)))
        slots = [slot if load.pin_slots else None for slot in range(load.concurrency or 1)]
        await asyncio.gather(*(agent(slot, unplayed) for slot in slots))

    run_loop(play_all(), VirtualLoop)
    return outcome
