"""Runs an experiment: each server once, and on it each arm from a cold start."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import msgspec

from prefixbench.config.server import ServerConfig
from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.messages import Json
from prefixbench.core.scrubbing import scrubbed
from prefixbench.results.lines import Line, PassResult
from prefixbench.results.prompts import packed
from prefixbench.results.redaction import portable
from prefixbench.results.store import Store
from prefixbench.runner.experiment import Arm, Experiment
from prefixbench.runner.group import Group
from prefixbench.runner.live import live_testbed
from prefixbench.runner.loop import run_server
from prefixbench.runner.traffic import require_times
from prefixbench.servers.server import checked_engine
from prefixbench.workloads import Workload

# A run may be resumed with other values of these.
NOT_IDENTITY = {"timeout_s", "port", "api_key_env"}
OPEN_LOAD_SLOTS = 4  # llama.cpp's own default


@dataclass(frozen=True)
class Mode:
    """Where an experiment runs."""

    simulated: bool = False
    fit: Path | None = None  # the measured run that a simulation takes its times from
    ray: str | None = None  # a cluster's address
    watch: Callable[[Line], None] | None = None  # sees each line as it is stored, and replaces the progress bar


def new_folder(name: str) -> Path:
    first = folder = Path("runs") / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    number = 1
    while folder.exists():
        folder = Path(f"{first}-{(number := number + 1)}")
    return folder


def server_groups(experiment: Experiment, launching: bool = True) -> dict[str, tuple[ServerConfig, list[Arm]]]:
    """The arms that share a server. Refuses any server setting that cannot work."""
    groups: dict[str, list[Arm]] = {}
    for arm in experiment.arms:
        groups.setdefault(arm.server.model_dump_json(exclude={"router", "routing"}), []).append(arm)
    slots = max(map(_slots_needed, experiment.arms))
    named = {}
    for number, arms in enumerate(groups.values(), 1):
        config = arms[0].server
        if checked_engine(config, launching).has_slots and not (config.url or config.slots or config.cache_tokens):
            config = config.model_copy(update={"slots": slots})
        named[f"server-{number}"] = config, arms
    return named


def _slots_needed(arm: Arm) -> int:
    at_once = arm.load.concurrency or (1 if arm.load.arrivals == "fixed" else OPEN_LOAD_SLOTS)
    return max(at_once, 1 + arm.strategy.build().needs_second_slot)


def measure(experiment: Experiment, folder: Path, mode: Mode | None = None) -> None:
    mode = mode or Mode()
    servers = server_groups(experiment, launching=not (mode.simulated or mode.ray))
    notes: list[str] = []
    workloads, repeats = dict.fromkeys(arm.workload for arm in experiment.arms), experiment.config.repeats
    scripts = {workload: workload.build_repeats(repeats, notes.append) for workload in workloads}
    for note in dict.fromkeys(notes):
        say(note)
    for arm in experiment.arms:
        if arm.load.arrivals == "recorded":
            require_times(scripts[arm.workload][0])
    run_group = _local_runner(mode)
    digests = {workload: _digest(each[0]) for workload, each in scripts.items()}
    meta = run_meta(experiment, servers, digests, mode) | {"notes": portable(list(dict.fromkeys(notes)))}
    settings = list(map(_identity, experiment.arms))
    identity = list(digests.values()), settings, repeats, mode.simulated, mode.fit
    with Store(folder, identity, meta, mode.watch) as store:
        if store.finished or store.progress:
            say(f"Resuming {folder}: {len(store.finished)} finished arms and all finished rounds are kept")
        groups = [
            Group(
                name, config, passes, {(arm.workload, n): scripts[arm.workload][n] for arm, n in passes}, store.progress
            )
            for name, (config, arms) in servers.items()
            if (passes := _passes(arms, repeats, store))
        ]

        def fail(group: Group, error: Exception) -> None:
            if len(servers) == 1:
                raise error
            say(f"{group.name} failed: {error}")
            for arm, repeat in group.passes:
                if (arm.name, repeat) not in store.finished:
                    store.add(PassResult(arm=arm.name, repeat=repeat, status="failed", error=scrubbed(str(error))))

        if mode.ray:
            from prefixbench.runner.cluster import run_on_ray

            run_on_ray(mode.ray, groups, store, fail)
            return
        for group in groups:
            try:
                run_group(group, store)
            except (RunError, UserError) as error:
                fail(group, error)


def _local_runner(mode: Mode) -> Callable[[Group, Store], None]:
    if not mode.simulated:
        return lambda group, store: run_loop(run_server(group, live_testbed, store.folder, store, not mode.watch))
    from prefixbench.runner.simulated import simulated_testbed

    timing = None
    if mode.fit:
        from prefixbench.simulator.timing import fit

        timing = fit(mode.fit)
    return lambda group, store: run_loop(
        run_server(group, partial(simulated_testbed, timing), store.folder, store), VirtualLoop
    )


def run_meta(
    experiment: Experiment, servers: dict[str, tuple[ServerConfig, list[Arm]]], digests: dict[Workload, str], mode: Mode
) -> Json:
    server_of = {arm.name: name for name, (_, arms) in servers.items() for arm in arms}
    arms = {
        arm.name: {
            "strategy": arm.strategy.name,
            "label": arm.strategy.label,
            "options": portable({key: value for _, options in arm.strategy.parts for key, value in options.items()}),
            "server": server_of[arm.name],
            "point": portable(arm.point),
            "workload": portable(arm.workload.model_dump()),
            "script": digests[arm.workload],
            "private": arm.workload.private,
            "fresh_repeats": arm.workload.is_fresh_each_repeat,
            "is_control": arm.strategy.build().is_control,
            "mends_agent": arm.workload.kind == "log" and arm.strategy.build().mends_agent,
            "load": arm.load.model_dump() | {"competing": arm.load.competing, "overlapping": arm.load.overlapping},
        }
        for arm in experiment.arms
    }
    config = portable(experiment.config.model_dump(mode="json"))
    source = "simulated" if mode.simulated else "measured"
    return {"name": experiment.name, "source": source, "config": config, "arms": arms}


def _identity(arm: Arm) -> object:
    options = [options for _, options in arm.strategy.parts]
    settings = arm.server.model_dump(exclude=NOT_IDENTITY), arm.workload.model_dump(), arm.load.model_dump()
    return arm.name, arm.strategy.name, options, settings, arm.scripted_summary_tokens, arm.ask_facts


def _digest(conversations: list[Conversation]) -> str:
    digest = hashlib.sha256()
    for conversation in conversations:
        digest.update(msgspec.json.encode(replace(conversation, turns=())))
        previous = None
        for turn in conversation.turns:
            if turn.recorded:  # each request repeats the one before
                digest.update(msgspec.json.encode(packed(turn.recorded.request, previous)))
                previous = turn.recorded.request
            digest.update(msgspec.json.encode(replace(turn, recorded=None)))
    return digest.hexdigest()[:20]


def _passes(arms: list[Arm], repeats: int, store: Store) -> list[tuple[Arm, int]]:
    """What is left to run. Each repeat starts one arm further on, so that drift favours none."""
    order = [(arms[(i + repeat) % len(arms)], repeat) for repeat in range(repeats) for i in range(len(arms))]
    return [(arm, repeat) for arm, repeat in order if (arm.name, repeat) not in store.finished]
