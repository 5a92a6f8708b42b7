"""`plan`, from top to bottom: the conversations, the search, the curve, and a config that checks the advice."""

import shlex
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError, several
from prefixbench.core.messages import Json
from prefixbench.engines.planning import Choice, Memory
from prefixbench.engines.setup import Setup
from prefixbench.models.defaults import GIB
from prefixbench.models.headers import name_without_weights
from prefixbench.planner.candidate import CONVERSATIONS_EACH, MOST_AGENTS, Candidate, Ground, most_simulated, next_count
from prefixbench.planner.progress import Bar
from prefixbench.planner.question import Load, agents_of, first_arm
from prefixbench.planner.result import Option, Plan, Point
from prefixbench.planner.search import FEWEST_COMPARED, Trial, curve_points, least_memory_gb, search
from prefixbench.results.redaction import without_keys
from prefixbench.runner.prediction import DEFAULT_DEVICE
from prefixbench.simulator.timing import Timing, fit
from prefixbench.workloads import Logged

USUAL_HOST_MEMORY_GB = 8  # beside a card; it is what llama.cpp takes by default
PLANNED_KEYS = {"context", "slots", "cache_tokens", "host_cache_mib", "args", "replicas", "router", "routing"}


def make_plan(
    load: Load,
    memory_gb: float,
    agents: int | None = None,
    host_memory_gb: float | None = None,
    fit_path: Path | None = None,
) -> Plan:
    if not memory_gb > 0 or not (host_memory_gb or 0) >= 0 or not 1 <= (1 if agents is None else agents) <= MOST_AGENTS:
        raise UserError(f"plan needs some memory, and from 1 to {MOST_AGENTS:,} agents.")
    notes: list[str] = []
    arm, timing = first_arm(load, notes.append), fit(fit_path) if fit_path else None
    setup_of = _setup_maker(arm.server)
    setup = setup_of(arm.server)
    setup.check()
    if host_memory_gb is None:
        host_memory_gb = USUAL_HOST_MEMORY_GB if setup.device == "cuda" else 0
    with Bar() as bar:
        bar.show("counting tokens", 0)
        conversations, context = agents_of(arm, setup_of, notes.append)
        ground = Ground(
            Memory(memory_gb * GIB, host_memory_gb * GIB),
            arm.load,
            timing.costs if timing else None,
            setup_of,
            most_simulated=most_simulated(conversations),
            stand_ins=most_simulated(conversations),
            replicas=setup.replicas,
        )
        start = Candidate(ground, arm.server.model_copy(update={"context": context}), conversations)
        _require_start(start)
        best, trials = search(start, agents, bar.show)
        bar.show("drawing the curve", 0.9)
        compared_agents = agents or max(FEWEST_COMPARED, best.most_agents)
        trials.insert(0, Trial(Choice("start", "no change"), start, start, is_taken=best is start))
        room_agents = min(MOST_AGENTS, max(best.most_agents, best.fitting_agents))
        points = curve_points(best.most_agents, [compared_agents, start.most_agents, room_agents])
        start_points = sorted({1, start.most_agents, next_count(start.most_agents), compared_agents, points[-1]})
        return Plan(
            engine=setup.facts.name,
            model=arm.server.model or "",
            device=setup.device,
            replicas=setup.replicas,
            memory_gb=memory_gb,
            host_memory_gb=host_memory_gb,
            context_tokens=context,
            capacity_tokens=best.planner.capacity_tokens,
            most_agents=best.most_agents,
            whole_conversations=best.fitting_agents,
            is_lower_bound=best.most_agents == MOST_AGENTS,
            command=_command(best),
            strategy=None if best.agents is start.agents else best.agents.arm.strategy.name.rpartition("+")[2],
            agents=agents,
            holds_agents=best.holds(agents) if agents else None,
            least_memory_gb=_least_memory_gb(start, best, agents) if agents else None,
            compared_agents=compared_agents,
            candidates=[_option(trial, compared_agents) for trial in trials],
            curve=[_point(best, number, is_advised=True) for number in points],
            start_curve=[] if best is start else [_point(start, number, is_advised=False) for number in start_points],
            ttft_error=timing.median_error if timing else None,
            notes=[*dict.fromkeys([*notes, *_notes(best, timing)])],
            config=_check_config(best, [n for n in points if n <= 2 * best.most_agents + 1 or n == compared_agents]),
        )


def _setup_maker(given: ServerConfig) -> Callable[[ServerConfig], Setup]:
    at_hand = name_without_weights(given.model or "")
    first = Setup(given.model_copy(update={"model": at_hand}), given.device or DEFAULT_DEVICE)

    def setup_of(config: ServerConfig) -> Setup:
        setup = Setup(config.model_copy(update={"model": at_hand}), first.device)
        setup.prompter = first.prompter  # a tokenizer takes long to load
        return setup

    return setup_of


def _require_start(start: Candidate) -> None:
    planner = start.planner
    if planner.can_start:
        return
    least_gb = least_memory_gb(start, lambda resized: True)
    fix = f"it needs {least_gb:g} GB" if least_gb else "no card holds it"
    on_cpu = ", or add --set server.device=cpu if there is no card" if not start.config.device else ""
    raise UserError(
        f"{planner.memory.device_bytes / GIB:g} GB leave a cache of {planner.capacity_tokens:,} tokens beside "
        f"{start.config.model}, less than one context of {planner.setup.context:,}, and {fix}: lower server.context, "
        f"name a smaller or quantised model{on_cpu}."
    )


def _least_memory_gb(start: Candidate, best: Candidate, agents: int) -> float | None:
    """Keeps the advised settings, but not a number of slots that was chosen for this card."""
    config = best.config.model_copy(update={"slots": start.config.slots})
    rivals = [best] if config == best.config else [best, Candidate(best.ground, config, best.agents, best)]
    sizes_gb = [least_memory_gb(each, lambda resized: resized.holds(agents)) for each in rivals]
    return min(filter(None, sizes_gb), default=None)


def _command(candidate: Candidate) -> str:
    return shlex.join(candidate.planner.command(candidate.config.model or ""))


def _option(trial: Trial, agents: int) -> Option:
    candidate, starts = trial.candidate, trial.candidate.planner.can_start
    outcome = candidate.outcome(agents) if starts else None
    return Option(
        topic=trial.choice.topic,
        name=trial.choice.name,
        is_advised=trial.is_taken,
        price=trial.choice.price,
        capacity_tokens=candidate.planner.capacity_tokens,
        most_agents=candidate.most_agents,
        gained_agents=candidate.most_agents - trial.before.most_agents,
        cached_pct=round(outcome.cached_pct, 2) if outcome else None,
        uncached_tokens=round(outcome.uncached_tokens) if outcome else None,
        strategy=candidate.agents.arm.strategy.name,
        server=candidate.planner.config().model_dump(mode="json", include=PLANNED_KEYS, exclude_defaults=True),
        command=_command(candidate) if starts else None,
    )


def _point(candidate: Candidate, agents: int, is_advised: bool) -> Point:
    outcome, ground = candidate.outcome(agents), candidate.ground
    is_scaled = agents > ground.most_simulated
    mean_ttft_s = p90_ttft_s = None
    if ground.costs and not is_scaled:
        ttfts_s = sorted(outcome.ttfts_s)
        mean_ttft_s, p90_ttft_s = round(fmean(ttfts_s), 4), round(ttfts_s[int(0.9 * len(ttfts_s))], 4)
    cached_pct, uncached_tokens = round(outcome.cached_pct, 2), round(outcome.uncached_tokens)
    lost_pct = round(100 * candidate.lost_share(agents), 2)
    unordered_pct = None
    if is_advised and candidate.load.one_at_a_time:
        unordered_pct = round(candidate.outcome(agents, is_unordered=True).cached_pct, 2)
    return Point(agents, cached_pct, uncached_tokens, lost_pct, unordered_pct, is_scaled, mean_ttft_s, p90_ttft_s)


def _notes(best: Candidate, timing: Timing | None) -> list[str]:
    setup, notes = best.planner.setup, best.planner.notes()
    if best.has_little_reuse:
        notes.append(
            "Even alone, these conversations reuse under half of their prompts, so there is little to collapse. "
            "The number of agents is that whose requests fit the cache together. See prefixbench explain."
        )
    if setup.facts.has_slots and best.most_agents < best.fitting_agents:
        notes.append(
            "Memory is not the limit here. A request takes the idle slot that matches it best, "
            "so agents with the same system prompt overwrite each other's conversations."
        )
    if setup.facts.has_slots and best.most_agents > best.fitting_agents:
        at_once = several(best.fitting_agents, "request")
        notes.append(f"The server computes only {at_once} at a time, and others wait: --fit shows for how long.")
    if setup.device != "cpu":
        notes.append("The server's own use of the card is an estimate: compare the capacity with the one in its log.")
    if timing is None:
        return [*notes, "There are no times: fit them to a measured run or a check file with --fit."]
    if (timing.engine, timing.model) != (setup.facts.name, best.config.model):
        notes.append(f"The times hold only if {timing.model} on {timing.engine} is the server that is planned here.")
    return [*notes, timing.note]


def _check_config(best: Candidate, points: list[int]) -> Json:
    """Gives a config with one case for each point of the curve."""
    arm = best.agents.arm
    server = best.planner.config().model_dump(mode="json", exclude_defaults=True)
    if best.planner.version:  # `run` takes no notice of it, but `simulate` then agrees with the plan
        server["version"] = best.planner.version
    workload = arm.workload.model_dump(mode="json", exclude_defaults=True) | {"kind": arm.workload.kind}
    if isinstance(arm.workload, Logged):
        workload["path"] = str(Path(arm.workload.path).expanduser().absolute())
    cases = {}
    for agents in points:
        count = CONVERSATIONS_EACH * agents
        case = {"load.concurrency": agents, "workload.conversations": count}
        if isinstance(arm.workload, Logged):
            case |= {"workload.conversations": min(count, best.agents.originals), "workload.fill_to": count}
        cases[f"agents={agents}"] = case
    options = {key: value for part in arm.strategy.parts for key, value in part.options.items()}
    config = {
        "server": server | {"engine": arm.server.engine, "model": arm.server.model},
        "workload": workload,
        "strategies": [{arm.strategy.name: options} if options else arm.strategy.name],
        "summaries": "scripted",
        "load": best.load.model_dump(mode="json", exclude_defaults=True),
        "cases": cases,
    }
    return dict(without_keys(config))
