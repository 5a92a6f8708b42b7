"""Runs an experiment: each server once, and on it each arm from a cold start."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import uvloop

from prefixbench.chat import Conversation, Json
from prefixbench.config import ServerConfig
from prefixbench.console import say
from prefixbench.engines.guard import without_paths
from prefixbench.errors import RunError, UserError
from prefixbench.experiment import Arm, Experiment, load_experiment
from prefixbench.plan import Plan, plan_arm
from prefixbench.progress import Bar
from prefixbench.records import Pass
from prefixbench.server import checked_engine
from prefixbench.store import Store, portable
from prefixbench.testbed import Testbed, live_testbed
from prefixbench.workloads import Workload

T = TypeVar("T")
# A run may be resumed with other values of these.
NOT_IDENTITY = {"timeout_s", "port", "api_key_env"}


def run(config: str | Path | Json, out: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Path:
    """Runs a config file, a shipped config's name or a dict, and gives the run folder, with its report."""
    from prefixbench.report.html import write_report

    experiment = load_experiment(config, overrides)
    folder = Path(out) if out else new_folder(experiment.name)
    measure(experiment, folder)
    write_report(folder)
    return folder


def new_folder(name: str) -> Path:
    first = folder = Path("runs") / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    number = 1
    while folder.exists():
        folder = Path(f"{first}-{(number := number + 1)}")
    return folder


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor() as pool:  # a notebook's own loop is in the way
            return pool.submit(uvloop.run, work).result()
    return uvloop.run(work)


def server_groups(experiment: Experiment) -> dict[str, tuple[ServerConfig, list[Arm]]]:
    """The arms that share a server. Refuses any server setting that cannot work."""
    groups: dict[str, list[Arm]] = {}
    for arm in experiment.arms:
        groups.setdefault(arm.server.model_dump_json(), []).append(arm)
    slots = max(max(arm.load.concurrency, 1 + arm.strategy.build().needs_second_slot) for arm in experiment.arms)
    named = {}
    for number, arms in enumerate(groups.values(), 1):
        config = arms[0].server
        if checked_engine(config).has_slots and not (config.url or config.slots or config.cache_tokens):
            config = config.model_copy(update={"slots": slots})
        named[f"server-{number}"] = config, arms
    return named


def measure(experiment: Experiment, folder: Path) -> None:
    groups = server_groups(experiment)
    scripts = cache(lambda workload: workload.build())
    digests = [_digest(scripts(workload)) for workload in dict.fromkeys(arm.workload for arm in experiment.arms)]
    settings = [_identity(arm) for arm in experiment.arms]
    identity = digests, settings, experiment.config.repeats
    with Store(folder, identity, run_meta(experiment)) as store:
        if store.finished:
            say(f"Resuming {folder}: {len(store.finished)} finished arms are kept")
        for name, (config, group) in groups.items():
            if passes := _passes(group, experiment.config.repeats, store):
                try:
                    run_loop(_on_server(name, live_testbed(config, folder / f"{name}.log"), passes, scripts, store))
                except (RunError, UserError) as error:
                    if len(groups) == 1:
                        raise
                    say(f"{name} failed: {error}")
                    for arm, repeat in _passes(group, experiment.config.repeats, store):
                        store.add(Pass(arm=arm.name, repeat=repeat, status="failed", error=without_paths(str(error))))


def run_meta(experiment: Experiment) -> Json:
    servers = {arm.name: name for name, (_, arms) in server_groups(experiment).items() for arm in arms}
    arms = {
        arm.name: {
            "strategy": arm.strategy.name,
            "label": arm.strategy.label,
            "options": portable({key: value for _, options in arm.strategy.parts for key, value in options.items()}),
            "server": servers[arm.name],
            "point": portable(arm.point),
            "workload": portable(arm.workload.model_dump()),
            "load": arm.load.model_dump(),
        }
        for arm in experiment.arms
    }
    config = portable(experiment.config.model_dump(mode="json"))
    return {"name": experiment.name, "source": "measured", "config": config, "arms": arms}


def _identity(arm: Arm) -> object:
    options = [options for _, options in arm.strategy.parts]
    settings = arm.server.model_dump(exclude=NOT_IDENTITY), arm.workload.model_dump(), arm.load.model_dump()
    return arm.name, arm.strategy.name, options, settings, arm.scripted_summary_tokens, arm.ask_facts


def _digest(conversations: list[Conversation]) -> str:
    digest = hashlib.sha256()
    for conversation in conversations:
        digest.update(msgspec.json.encode(conversation))
    return digest.hexdigest()


def _passes(arms: list[Arm], repeats: int, store: Store) -> list[tuple[Arm, int]]:
    """What is left to run. Each repeat starts one arm further on, so that drift favours none."""
    order = [(arms[(i + repeat) % len(arms)], repeat) for repeat in range(repeats) for i in range(len(arms))]
    return [(arm, repeat) for arm, repeat in order if (arm.name, repeat) not in store.finished]


async def _on_server(
    name: str,
    opening: AbstractAsyncContextManager[Testbed],
    passes: list[tuple[Arm, int]],
    scripts: Callable[[Workload], list[Conversation]],
    store: Store,
) -> None:
    async with opening as testbed:
        plans: dict[str, Plan] = {}
        for arm, _ in passes:
            if arm.load.pin_slots and not testbed.slots:
                raise UserError("load.pin_slots needs llama.cpp's slots, which this server lacks: remove it.")
            if arm.name not in plans:
                plans[arm.name] = await plan_arm(arm, scripts(arm.workload), testbed.context)
                await testbed.require_possible(arm, plans[arm.name])
        store.describe_server(name, testbed.describe())
        with Bar(sum(plans[arm.name].work_tokens for arm, _ in passes), len(passes)) as bar:
            for arm, repeat in passes:
                bar.begin(arm.name)
                result, conversations = Pass(arm=arm.name, repeat=repeat), scripts(arm.workload)
                step = plans[arm.name].work_tokens / sum(len(conversation.turns) for conversation in conversations)
                if arm.strategy.build().needs_second_slot and (testbed.slots or 0) < 2:
                    result.status, result.warnings = "skipped", ["Skipped, as it needs two llama.cpp slots."]
                else:
                    await testbed.run_pass(arm, conversations, result, store.add, partial(bar.advance, step))
                store.add(result)
                if result.error:
                    say(f"{arm.name} failed: {result.error}")
