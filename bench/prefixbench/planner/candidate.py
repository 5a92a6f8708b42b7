"""One set of settings, and how many agents it holds."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from prefixbench.config.load import LoadConfig
from prefixbench.config.server import ServerConfig
from prefixbench.engines.planning import Memory, Planner, planner_of
from prefixbench.engines.scheduling import batching_of
from prefixbench.engines.setup import Setup
from prefixbench.planner.agents import Agents
from prefixbench.planner.contest import BusyRouter, Outcome, Tally, compete
from prefixbench.simulator.costs import UNTIMED, Costs
from prefixbench.simulator.routing import Router
from prefixbench.simulator.scheduler import Scheduler

CONVERSATIONS_EACH = 2  # with one, the load would thin out as the short ones end
COLLAPSE_SHARE = 0.05  # of the tokens of later turns, lost to the other agents
LITTLE_REUSE_SHARE = 0.5
MOST_AGENTS = 1024
MOST_SIMULATED, FEWEST_SIMULATED = 16, 4
MOST_SIMULATED_TOKENS = 40_000_000  # in one contest; long conversations are played by fewer agents
COARSE_STEP = 1.05


def next_count(agents: int) -> int:
    """Gives the next number of agents that is tried: each one up to 40, and from there 5% more."""
    return min(MOST_AGENTS, max(agents + 1, int(agents * COARSE_STEP)))


def _counts() -> list[int]:
    counts = [1]
    while counts[-1] < MOST_AGENTS:
        counts.append(next_count(counts[-1]))
    return counts


@dataclass(frozen=True)
class Ground:
    """What all candidates have in common."""

    memory: Memory
    load: LoadConfig  # as the user gave it
    costs: Costs | None
    setup_of: Callable[[ServerConfig], Setup]
    most_simulated: int  # up to this number, every agent is played
    stand_ins: int  # and for more, this many
    replicas: int  # as the user gave it


def most_simulated(agents: Agents) -> int:
    affordable = int(MOST_SIMULATED_TOKENS / (CONVERSATIONS_EACH * agents.mean_sent_tokens))
    return max(FEWEST_SIMULATED, min(MOST_SIMULATED, affordable))


class Candidate:
    def __init__(self, ground: Ground, config: ServerConfig, agents: Agents, before: "Candidate | None" = None) -> None:
        """`before` is what these settings are a change to."""
        self.ground, self.config, self.agents, self._before = ground, config, agents, before
        self.planner: Planner = planner_of(ground.setup_of(config), ground.memory)
        self._outcomes: dict[tuple[int, bool], Outcome] = {}

    @property
    def load(self) -> LoadConfig:
        """Without times, nothing tells how requests and pauses overlap, so agents take turns.

        Where the user has several replicas they do not, since the routing depends on the load.
        """
        given, is_timed = self.ground.load, self.ground.costs is not None
        takes_turns = not is_timed and self.ground.replicas == 1
        if "one_at_a_time" in given.model_fields_set:
            takes_turns = given.one_at_a_time
        pause_s = "scripted" if is_timed and given.pause_s is None else given.pause_s
        kept = given.model_dump(include={"pin_slots", "speedup"})
        return LoadConfig(one_at_a_time=takes_turns, pause_s=None if takes_turns else pause_s, **kept)

    def with_memory(self, device_bytes: float) -> "Candidate":
        ground = replace(self.ground, memory=replace(self.ground.memory, device_bytes=device_bytes))
        return Candidate(ground, self.config, self.agents, self._before)

    def outcome(self, agents: int, is_unordered: bool = False) -> Outcome:
        if (agents, is_unordered) not in self._outcomes:
            self._outcomes[agents, is_unordered] = self._played(agents, is_unordered)
        return self._outcomes[agents, is_unordered]

    def _played(self, agents: int, is_unordered: bool = False, most_missed_tokens: float = math.inf) -> Outcome:
        """Many agents are stood in for by fewer, on a server that is smaller and slower in proportion."""
        played = self._stand_ins(agents)
        conversations = [self.agents.steps(number) for number in range(CONVERSATIONS_EACH * played)]
        load, share = self.load.model_copy(update={"concurrency": played}), played / agents
        schedulers = [self._scheduler(share) for _ in range(self.planner.setup.replicas)]
        costs = _slower(self.ground.costs, share) if self.ground.costs else UNTIMED
        is_what_if = len(schedulers) > self.ground.replicas and load.one_at_a_time
        router_of = partial(BusyRouter if is_what_if else Router, routing=self.config.routing)
        return compete(conversations, load, schedulers, router_of, costs, is_unordered, most_missed_tokens)

    def _stand_ins(self, agents: int) -> int:
        """Gives how many agents are played. Slots come only whole, so the number keeps their ratio to the agents."""
        if agents <= self.ground.most_simulated:
            return agents
        most, slots = self.ground.stand_ins, self.planner.config().slots
        played_slots = (slots or 0) * most // agents
        if not slots or not played_slots or not self.planner.setup.facts.has_slots:
            return most
        return math.ceil(agents * played_slots / slots)

    def lost_share(self, agents: int) -> float:
        """Gives the share of the later turns' tokens that is cached for one agent, and missed among so many."""
        alone = self._alone(agents)
        lost_tokens = self.outcome(agents).later_missed_tokens - alone.later_missed_tokens
        return max(0.0, lost_tokens / max(1, alone.later_prompt_tokens))

    def _alone(self, agents: int) -> Tally:
        """Gives the sums for these agents' conversations, had one agent played them."""
        numbers = range(CONVERSATIONS_EACH * self._stand_ins(agents))
        later_steps = [step for number in numbers for step in self.agents.steps(number) if step.turn]
        return Tally(sum(step.prompt_tokens for step in later_steps), sum(map(self._missed_alone_tokens, numbers)))

    def holds(self, agents: int) -> bool:
        """Tells whether the agents reuse nearly as much as one would alone."""
        if self.has_little_reuse and agents > self.fitting_agents:
            return False  # there is nothing to lose, so only the room for their requests counts
        alone = self._alone(agents)
        most_missed_tokens = alone.later_missed_tokens + COLLAPSE_SHARE * alone.later_prompt_tokens
        outcome = self._outcomes.get((agents, False)) or self._played(agents, most_missed_tokens=most_missed_tokens)
        if outcome.later_missed_tokens > most_missed_tokens:
            return False
        self._outcomes[agents, False] = outcome  # it was played to its end
        return True

    @property
    def fitting_agents(self) -> int:
        """Gives the number whose longest requests fit the cache together, if they share nothing."""
        planner = self.planner
        if planner.setup.facts.has_slots:
            return planner.setup.replicas * planner.capacity_tokens // planner.setup.context
        return max(1, int(planner.setup.replicas * planner.capacity_tokens / self.agents.mean_peak_tokens))

    @cached_property
    def has_little_reuse(self) -> bool:
        alone = self._in_series.conversations.values()
        later_tokens = sum(each.later_prompt_tokens for each in alone)
        return sum(each.later_missed_tokens for each in alone) >= (1 - LITTLE_REUSE_SHARE) * later_tokens

    @cached_property
    def most_agents(self) -> int:
        """Steps away from a guess, in ever longer strides, until the collapse is enclosed. Then it halves the gap."""
        if not self.planner.can_start:
            return 0
        counts = _counts()
        if self.planner.setup.facts.has_slots or self.has_little_reuse:  # the answer is often exactly this
            counts = sorted({*counts, min(MOST_AGENTS, self.fitting_agents)})
        held, lost, stride = 0, len(counts), 1  # the first two are places in `counts`
        tried = max(1, bisect_right(counts, self._guess) - 1)
        while lost > held + 1:
            if self.holds(counts[tried]):
                held, tried = tried, tried + stride
            else:
                lost, tried = tried, tried - stride
            stride *= 2
            if not held < tried < lost:
                tried = (held + lost) // 2
        return counts[held]

    @property
    def _guess(self) -> int:
        """A change holds about as many more agents as it has more room."""
        before = self._before
        if not before or not before.most_agents:
            return self.fitting_agents
        return round(before.most_agents * self.fitting_agents / max(1, before.fitting_agents))

    @cached_property
    def _in_series(self) -> Outcome:
        """One agent plays each conversation, and a copy of each, which finds cached what the two share."""
        count = min(2 * self.agents.originals, CONVERSATIONS_EACH * self.ground.most_simulated)
        conversations = [self.agents.steps(number) for number in range(count)]
        return compete(conversations, LoadConfig(), [self._scheduler(1)], partial(Router, routing="sticky"), UNTIMED)

    def _missed_alone_tokens(self, number: int) -> int:
        tallies, originals = self._in_series.conversations, self.agents.originals
        missed_tokens = (tallies.get(number) or tallies[originals + number % originals]).later_missed_tokens
        # A choice of slot that costs even a lone agent its cache must not pass for one that holds many.
        if self._before and self.planner.setup.facts.has_slots:
            return min(missed_tokens, self._before._missed_alone_tokens(number))
        return missed_tokens

    def _scheduler(self, share: float) -> Scheduler:
        planner = self.planner
        batching = batching_of(planner.setup.facts.name, planner.flags, planner.on_gpu, planner.config().slots)
        batching = replace(batching, most_running=max(1, int(batching.most_running * share + 1e-9)))
        return Scheduler(planner.empty_cache(share), batching)


def _slower(costs: Costs, share: float) -> Costs:
    """Each token stands for those of several agents."""
    return replace(
        costs,
        token_s=costs.token_s / share,
        prefill_pair_s=costs.prefill_pair_s / share,
        decode_pair_s=costs.decode_pair_s / share,
    )
