"""What is settled before any server starts: the conversations, and which arms share which server."""

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.engines.checking import check_server
from prefixbench.engines.facts import facts_of
from prefixbench.engines.setup import Setup
from prefixbench.runner.experiment import Arm, Experiment
from prefixbench.runner.schedule import Scripts
from prefixbench.runner.traffic import require_times
from prefixbench.workloads import Command, Logged
from prefixbench.workloads.base import Note

OPEN_LOAD_SLOTS = 4  # llama.cpp's own default
Servers = dict[str, tuple[ServerConfig, list[Arm]]]  # by name


def build_scripts(experiment: Experiment, note: Note) -> Scripts:
    scripts = {}
    for workload in dict.fromkeys(arm.workload for arm in experiment.arms):
        for repeat, conversations in enumerate(workload.build_repeats(experiment.config.repeats, note)):
            scripts[workload, repeat] = conversations
    for arm in experiment.arms:
        if isinstance(arm.workload, Command):
            _require_one_agent_alone(arm)
        elif arm.load.arrivals == "recorded":
            require_times(scripts[arm.workload, 0])
    return scripts


def require_replayable(experiment: Experiment, purpose: str) -> None:
    if any(isinstance(arm.workload, Command) for arm in experiment.arms):
        raise UserError(
            f"A workload of kind command needs its agent and a live server on this machine, so it cannot be {purpose}: "
            "log the agent with `prefixbench record`, and give that log as workload.path."
        )


def _require_one_agent_alone(arm: Arm) -> None:
    if arm.load.competing or arm.load.pin_slots or arm.load.pause_s is not None:
        raise UserError("A workload of kind command runs one task at a time, at the agent's own pace: remove `load`.")
    if len(arm.server.members()) > 1 or arm.server.router:
        raise UserError("A workload of kind command needs a single server: remove the replicas and the router.")


def server_groups(experiment: Experiment, scripts: Scripts, launching: bool = True) -> Servers:
    """The arms that share a server. Refuses any server setting that cannot work."""
    groups: dict[str, list[Arm]] = {}
    for arm in experiment.arms:
        groups.setdefault(arm.server.model_dump_json(exclude={"router", "routing"}), []).append(arm)
    slots = max(map(_slots_needed, experiment.arms))
    named = {}
    for number, arms in enumerate(groups.values(), 1):
        config = arms[0].server
        if facts_of(config.engine).has_slots and not (config.url or config.slots or config.cache_tokens):
            config = config.model_copy(update={"slots": slots})
        check_server(config, launching)
        if not (config.url or config.context or config.cache_tokens):
            config = _with_context_for_logs(config, arms, scripts)
            if config.context:
                check_server(config, launching)  # a longer context needs more memory
        named[f"server-{number}"] = config, arms
    return named


def _slots_needed(arm: Arm) -> int:
    at_once = arm.load.concurrency or (1 if arm.load.arrivals == "fixed" else OPEN_LOAD_SLOTS)
    return max(at_once, 1 + arm.strategy.build().needs_second_slot)


def _with_context_for_logs(config: ServerConfig, arms: list[Arm], scripts: Scripts) -> ServerConfig:
    """Raises the default context to what the arms' logs need, as far as the model allows."""
    logs = {arm.workload for arm in arms if isinstance(arm.workload, Logged)}
    if not logs:
        return config
    setup = Setup(config)
    needed_tokens = max(log.context_tokens(scripts[log, 0]) for log in logs)
    context = min(needed_tokens, setup.model.context_tokens or needed_tokens)
    return config.model_copy(update={"context": context}) if context > setup.context else config
