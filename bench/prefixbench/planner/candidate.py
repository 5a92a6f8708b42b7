"""One set of settings, and how many agents it holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from prefixbench.config.load import LoadConfig
from prefixbench.config.server import ServerConfig
from prefixbench.engines.planning import Memory, Planner, planner_of
from prefixbench.engines.scheduling import batching_of
from prefixbench.engines.setup import Setup
from prefixbench.planner.agents import Agents
from prefixbench.planner.contest import Outcome, compete
from prefixbench.simulator.costs import UNTIMED, Costs
from prefixbench.simulator.scheduler import Scheduler

CONVERSATIONS_EACH = 2  # with one, the load would thin out as the short ones end
COLLAPSE_SHARE = 0.05  # of the tokens of later turns, lost to the other agents
LITTLE_REUSE_SHARE = 0.5
MOST_AGENTS = 1024
MOST_SIMULATED, FEWEST_SIMULATED = 16, 4
MOST_SIMULATED_TOKENS = 40_000_000  # in one contest; long conversations are played by fewer agents
COARSE_STEP = 1.06  # numbers of agents that are not simulated one for one are told apart only by this factor


@dataclass(frozen=True)
class Ground:
    """What all candidates have in common."""

    memory: Memory
    load: LoadConfig
    costs: Costs | None
    setup_of: Callable[[ServerConfig], Setup]
    most_simulated: int


def most_simulated(agents: Agents) -> int:
    affordable = int(MOST_SIMULATED_TOKENS / (CONVERSATIONS_EACH * agents.mean_sent_tokens))
    return max(FEWEST_SIMULATED, min(MOST_SIMULATED, affordable))


class Candidate:
    def __init__(self, ground: Ground, config: ServerConfig, agents: Agents, guess: int | None = None) -> None:
        self.ground, self.config, self.agents, self._guess = ground, config, agents, guess
        self.planner: Planner = planner_of(ground.setup_of(config), ground.memory)
        self._outcomes: dict[int, Outcome] = {}
        self._alone: dict[int, Outcome] = {}

    def with_memory(self, device_bytes: float) -> "Candidate":
        ground = replace(self.ground, memory=replace(self.ground.memory, device_bytes=device_bytes))
        other = Candidate(ground, self.config, self.agents)
        other._alone = self._alone  # any cache that starts holds one conversation
        return other

    def outcome(self, agents: int) -> Outcome:
        """Many agents are stood in for by fewer, on a server that is smaller and slower in proportion."""
        if agents not in self._outcomes:
            played = min(agents, self.ground.most_simulated)
            conversations = [self.agents.steps(number) for number in range(CONVERSATIONS_EACH * played)]
            load, share = self.ground.load.model_copy(update={"concurrency": played}), played / agents
            schedulers = [self._scheduler(share) for _ in range(self.planner.setup.replicas)]
            costs = _slower(self.ground.costs, share) if self.ground.costs else UNTIMED
            self._outcomes[agents] = compete(conversations, load, schedulers, self.config.routing, costs)
        return self._outcomes[agents]

    def holds(self, agents: int) -> bool:
        """Tells whether the agents reuse nearly as much as each would alone."""
        if self.has_little_reuse and agents > self.fitting_agents:
            return False  # there is nothing to lose, so only the room for their requests counts
        outcome = self.outcome(agents)
        alone = [self._played_alone(number) for number in range(outcome.conversations)]
        missed_alone = sum(each.later_prompt_tokens - each.later_cached_tokens for each in alone)
        lost_tokens = outcome.later_prompt_tokens - outcome.later_cached_tokens - missed_alone
        return lost_tokens <= COLLAPSE_SHARE * outcome.later_prompt_tokens

    @property
    def fitting_agents(self) -> int:
        """Gives the number whose longest requests fit the cache together, if they share nothing."""
        planner = self.planner
        if planner.setup.facts.has_slots:
            return planner.setup.replicas * planner.capacity_tokens // planner.setup.context
        return max(1, int(planner.setup.replicas * planner.capacity_tokens / self.agents.mean_peak_tokens))

    @cached_property
    def has_little_reuse(self) -> bool:
        alone = [self._played_alone(number) for number in range(self.agents.originals)]
        later_tokens = sum(each.later_prompt_tokens for each in alone)
        return sum(each.later_cached_tokens for each in alone) <= LITTLE_REUSE_SHARE * later_tokens

    @cached_property
    def most_agents(self) -> int:
        """Steps away from a guess, in ever longer strides, until the collapse is enclosed. Then it halves the gap."""
        if not self.planner.can_start:
            return 0
        held, lost = 1, MOST_AGENTS + 1
        tried = min(MOST_AGENTS, max(2, self._guess or self.fitting_agents))
        stride = self._next_above(tried) - tried
        while lost > self._next_above(held) or (lost > MOST_AGENTS > held):
            if self.holds(tried):
                held, tried = tried, min(MOST_AGENTS, tried + stride)
            else:
                lost, tried = tried, tried - stride
            stride *= 3
            if not held < tried < lost:
                tried = (held + lost) // 2
        return held

    def _next_above(self, agents: int) -> int:
        return agents + 1 if agents <= self.ground.most_simulated else math.ceil(agents * COARSE_STEP)

    def _played_alone(self, number: int) -> Outcome:
        original = number % self.agents.originals
        if original not in self._alone:
            steps = self.agents.steps(original)
            self._alone[original] = compete([steps], LoadConfig(), [self._scheduler(1)], "sticky", UNTIMED)
        return self._alone[original]

    def _scheduler(self, share: float) -> Scheduler:
        planner = self.planner
        batching = batching_of(planner.setup.facts.name, planner.setup.flags, planner.on_gpu, planner.config().slots)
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
