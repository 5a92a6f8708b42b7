"""Tries one change at a time, and keeps those that pay."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from prefixbench.engines.planning import Choice
from prefixbench.models.defaults import GIB
from prefixbench.planner.agents import Agents
from prefixbench.planner.candidate import Candidate, next_count
from prefixbench.strategies import StrategySpec

FEWEST_COMPARED = 2
LEAST_GAIN = 0.02  # a smaller saving of prefill is not worth a flag
ROUGH_STAND_INS = 8
ORDER_NOISE = 0.05  # by which one random order can favour either of two equal settings
NEEDS_ORDER = "it loses when agents come in no fixed order"
HOLDS_FEWER = "it holds fewer agents"
WAITS_LONGER = "agents would wait longer"
MOST_MEMORY_BYTES = 4096 * GIB
MEMORY_PRECISION = 0.01
# Each strategy, with the reason why it is never advised, if there is one.
STRATEGIES = {"repair": None, "log_values": "it can drop text, such as a message's time stamp"}


@dataclass(frozen=True)
class Trial:
    choice: Choice
    candidate: Candidate
    before: Candidate  # what it is a change to
    is_taken: bool = False


def search(start: Candidate, agents: int | None, show: Callable[[str, float], None]) -> tuple[Candidate, list[Trial]]:
    """Gives the best candidate, and all that were tried. `show` is told of each, with the share that is done."""
    strategies = [Choice("strategy", name, price=price) for name, price in STRATEGIES.items()]
    choices = [*strategies, *start.planner.choices(), *_common_choices(start)]
    choices.sort(key=lambda choice: choice.price is not None)  # these are then tried on the final advice
    best = start
    trials: list[Trial] = []
    for _, rivals in itertools.groupby(choices, key=lambda choice: (choice.topic, choice.price)):
        before, first = best, len(trials)
        for choice in rivals:
            show(choice.name, len(trials) / len(choices))
            candidate = _changed(before, choice, start.agents)
            trial = Trial(choice, candidate, before)
            compared = agents or max(FEWEST_COMPARED, candidate.most_agents, best.most_agents)
            if candidate.most_agents and not choice.price and _is_better(candidate, best, compared):
                objection = _objection(candidate, best, compared)
                # A strategy that makes more reusable has more to lose, so its number of agents is no fair measure.
                if not agents and choice.topic != "strategy" and candidate.most_agents < best.most_agents:
                    objection = HOLDS_FEWER
                if objection:
                    trial = replace(trial, choice=replace(choice, price=objection))
                else:
                    best = candidate
            trials.append(trial)
        for index in range(first, len(trials)):
            if trials[index].candidate is best and best is not before:
                trials[index] = replace(trials[index], is_taken=True)
    return best, trials


def _common_choices(start: Candidate) -> list[Choice]:
    setup, found = start.planner.setup, []
    longer = 2 * setup.context
    if setup.facts.has_slots and longer <= (setup.model.context_tokens or longer):
        name = f"twice the context ({longer:,})"
        found.append(Choice("context", name, settings={"context": longer}, price="no request needs it"))
    replicas, price = setup.replicas, None
    if replicas == 1:
        replicas, price = 2, "it needs a second card" if start.planner.on_gpu else "it needs the memory twice"
    for routing in ("sticky", "round_robin", "cache_aware"):
        settings = {"replicas": replicas, "routing": routing, "router": setup.config.router}
        if routing == "cache_aware":
            settings["router"] = setup.config.router or "vllm-router"
        if price or "routing" not in setup.config.model_fields_set:
            found.append(Choice("routing", f"{replicas} replicas, {routing}", settings=settings, price=price))
    return found


def _changed(before: Candidate, choice: Choice, given: Agents) -> Candidate:
    """Gives `before` itself if the choice changes nothing."""
    if choice.topic == "strategy":
        agents = given.under(replace(given.arm, strategy=_followed_by(given.arm.strategy, choice.name)))
        if agents.original_requests == before.agents.original_requests:
            return before
        return Candidate(before.ground, before.config, agents, before)
    config = before.config.model_copy(update={**choice.settings, "args": _with_flags(before.config.args, choice.args)})
    ground = replace(before.ground, load=before.ground.load.model_copy(update=choice.load))
    if config == before.config and ground == before.ground:
        return before
    if choice.price:  # it is only shown, so a rougher figure will do
        ground = replace(ground, stand_ins=min(ground.stand_ins, ROUGH_STAND_INS))
    return Candidate(ground, config, before.agents, before)


def _with_flags(args: tuple[str, ...], added: tuple[str, ...]) -> tuple[str, ...]:
    """Drops the value that an earlier choice gave to the same flag."""
    for flag, value in itertools.pairwise(added):
        if flag.startswith("--") and not value.startswith("--") and flag in args:
            place = args.index(flag)
            args = args[:place] + args[place + 2 :]
    return (*args, *(word for word in added if not (word.startswith("--") and word in args)))


def _followed_by(first: StrategySpec, name: str) -> StrategySpec:
    second = StrategySpec.parse(name)
    if first.name == "as_recorded":
        return second
    return StrategySpec(f"{first.name}+{name}", f"{first.label}+{name}", (*first.parts, *second.parts))


def _objection(challenger: Candidate, best: Candidate, agents: int) -> str | None:
    """Gives the reason why settings that save prefill are not advised after all, if there is one."""
    if challenger.ground.costs:
        wait_s, before_s = (fmean(each.outcome(agents).ttfts_s) for each in (challenger, best))
        if wait_s > (1 + ORDER_NOISE) * before_s:
            return WAITS_LONGER
    elif challenger.load.one_at_a_time:  # real agents do not take strict turns
        uncached_tokens, before_tokens = (each.outcome(agents, True).uncached_tokens for each in (challenger, best))
        if uncached_tokens > (1 + ORDER_NOISE) * before_tokens:
            return NEEDS_ORDER
    return None


def _is_better(challenger: Candidate, best: Candidate, compared: int) -> bool:
    """The one with less prefill for the `compared` number of agents wins, or else the one that holds more."""
    ratio = challenger.outcome(compared).uncached_tokens / best.outcome(compared).uncached_tokens
    if abs(ratio - 1) > LEAST_GAIN:
        return ratio < 1
    return challenger.most_agents > best.most_agents


def least_memory_gb(candidate: Candidate, is_enough: Callable[[Candidate], bool]) -> float | None:
    """Gives the least memory with which these settings are enough, rounded up to three digits."""

    def works(device_bytes: float) -> bool:
        resized = candidate.with_memory(device_bytes)
        return resized.planner.can_start and is_enough(resized)

    too_little, enough = 0.0, candidate.ground.memory.device_bytes
    while not works(enough):
        too_little, enough = enough, 4 * enough
        if too_little > MOST_MEMORY_BYTES:
            return None
    while enough - too_little > MEMORY_PRECISION * enough:
        middle = (too_little + enough) / 2
        if works(middle):
            enough = middle
        else:
            too_little = middle
    decimals = 2 - math.floor(math.log10(enough / GIB))
    return round(float(math.ceil(enough / GIB * 10**decimals) / 10**decimals), decimals)


def curve_points(most_agents: int, also: Sequence[int]) -> list[int]:
    """Gives the numbers of agents to draw: some below the collapse, those around it, and some far above."""
    first_lost = next_count(most_agents)
    around = (max(1, most_agents - 1), most_agents, first_lost, next_count(first_lost))
    return sorted({1, *around, *also, *(math.ceil(most_agents * factor) for factor in (0.5, 1.5, 2))})
