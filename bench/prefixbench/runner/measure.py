"""Runs an experiment into a run folder, here or on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.scrubbing import scrubbed
from prefixbench.results.lines import Line, PassResult
from prefixbench.results.redaction import portable
from prefixbench.results.store import Store
from prefixbench.runner.description import arm_identity, digest, run_meta
from prefixbench.runner.experiment import Experiment
from prefixbench.runner.group import Group
from prefixbench.runner.live import live_testbed
from prefixbench.runner.loop import run_server
from prefixbench.runner.preparation import Servers, build_scripts, require_replayable, server_groups
from prefixbench.runner.schedule import Scripts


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


def measure(experiment: Experiment, folder: Path, mode: Mode | None = None) -> None:
    mode = mode or Mode()
    if mode.simulated or mode.ray:
        require_replayable(experiment, "simulated" if mode.simulated else "run on a cluster")
    notes: list[str] = []
    scripts = build_scripts(experiment, notes.append)
    for note in dict.fromkeys(notes):
        say(note)
    servers = server_groups(experiment, scripts, launching=not (mode.simulated or mode.ray))
    run_group = _local_runner(mode)
    digests = {workload: digest(each) for (workload, repeat), each in scripts.items() if repeat == 0}
    meta = run_meta(experiment, servers, digests, mode.simulated) | {"notes": portable(list(dict.fromkeys(notes)))}
    repeats = experiment.config.repeats
    identity = list(digests.values()), list(map(arm_identity, experiment.arms)), repeats, mode.simulated, mode.fit
    with Store(folder, identity, meta, mode.watch) as store:
        if store.finished or store.progress:
            say(f"Resuming {folder}: {len(store.finished)} finished arms and all finished rounds are kept")
        groups = _groups(servers, scripts, repeats, store)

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
    from prefixbench.simulator.prompts import SharedPrompts

    timing = None
    if mode.fit:
        from prefixbench.simulator.timing import fit

        timing = fit(mode.fit)
    opener = partial(simulated_testbed, timing, SharedPrompts())
    return lambda group, store: run_loop(run_server(group, opener, store.folder, store), VirtualLoop)


def _groups(servers: Servers, scripts: Scripts, repeats: int, store: Store) -> list[Group]:
    """Gives what is left to run on each server. Each repeat starts one arm further on, so that drift favours none."""
    groups = []
    for name, (config, arms) in servers.items():
        passes = []
        for repeat in range(repeats):
            first = repeat % len(arms)
            passes += [(arm, repeat) for arm in arms[first:] + arms[:first] if (arm.name, repeat) not in store.finished]
        if passes:
            own_scripts = {(arm.workload, repeat): scripts[arm.workload, repeat] for arm, repeat in passes}
            groups.append(Group(name, config, passes, own_scripts, store.progress))
    return groups
