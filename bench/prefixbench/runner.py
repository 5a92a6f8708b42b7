"""Runs an experiment: each server once, and on it each arm from a cold start."""

import asyncio
import hashlib
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import uvloop

from prefixbench.chat import Conversation, Json
from prefixbench.checks import Checks
from prefixbench.collector import Collector, Tally
from prefixbench.config import ServerConfig
from prefixbench.console import say
from prefixbench.engines.guard import without_paths
from prefixbench.errors import RunError, UserError
from prefixbench.experiment import Arm, Experiment, load_experiment
from prefixbench.plan import Plan, plan_arm
from prefixbench.progress import Bar
from prefixbench.records import Pass
from prefixbench.replay import replay
from prefixbench.server import Server, checked_engine
from prefixbench.session import ServerLostError, Trial
from prefixbench.store import Store, portable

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
    most_concurrent = max(arm.load.concurrency for arm in experiment.arms)
    named = {}
    for number, arms in enumerate(groups.values(), 1):
        config = arms[0].server
        if checked_engine(config).has_slots and not (config.url or config.slots or config.cache_tokens):
            config = config.model_copy(update={"slots": most_concurrent})
        named[f"server-{number}"] = config, arms
    return named


def measure(experiment: Experiment, folder: Path) -> None:
    groups = server_groups(experiment)
    scripts = cache(lambda workload: workload.build())
    digests = [_digest(scripts(workload)) for workload in dict.fromkeys(arm.workload for arm in experiment.arms)]
    identity = digests, experiment.config.model_dump(exclude={"server": NOT_IDENTITY})
    with Store(folder, identity, run_meta(experiment)) as store:
        if store.finished:
            say(f"Resuming {folder}: {len(store.finished)} finished arms are kept")
        for name, (config, group) in groups.items():
            if passes := _passes(group, experiment.config.repeats, store):
                work = {arm.name: scripts(arm.workload) for arm in group}
                try:
                    run_loop(_on_server(name, config, passes, work, store))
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
            "server": servers[arm.name],
            "point": portable(arm.point),
            "workload": portable(arm.workload.model_dump()),
            "load": arm.load.model_dump(),
        }
        for arm in experiment.arms
    }
    config = portable(experiment.config.model_dump(mode="json"))
    return {"name": experiment.name, "source": "measured", "config": config, "arms": arms}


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
    name: str, config: ServerConfig, passes: list[tuple[Arm, int]], work: dict[str, list[Conversation]], store: Store
) -> None:
    async with Server(config, store.folder / f"{name}.log") as server:
        checks = Checks(server)
        await checks.before_run()
        plans: dict[str, Plan] = {}
        for arm, _ in passes:
            if arm.name not in plans:
                plans[arm.name] = await plan_arm(arm, work[arm.name], server.context)
                await _require_possible(arm, plans[arm.name], checks)
        store.describe_server(name, _describe(server, checks))
        with Bar(sum(plans[arm.name].work_tokens for arm, _ in passes), len(passes)) as bar:
            lost = False
            for arm, repeat in passes:
                bar.begin(arm.name)
                if lost and server.process:
                    await server.restart()
                result = Pass(arm=arm.name, repeat=repeat)
                try:
                    result.cold = await checks.cold_start()
                    await _one_pass(arm, work[arm.name], plans[arm.name], checks, store, bar, result)
                    lost = False
                except (RunError, ServerLostError) as error:
                    result.status, result.error, lost = "failed", without_paths(str(error)), True
                    if server.process and isinstance(error, ServerLostError):
                        await asyncio.sleep(0.2)  # for the last lines of its log
                        result.error = (
                            result.error if server.process.alive else str(server.process.failure("The server died"))
                        )
                store.add(result)
                if result.error:
                    say(f"{arm.name} failed: {result.error}")


async def _require_possible(arm: Arm, plan: Plan, checks: Checks) -> None:
    server = checks.server
    if checks.renders_tools is False and arm.strategy.needs_rendered_tools:
        raise UserError(
            f"This server leaves tools out of the prompt, so {arm.name} would measure nothing: "
            "remove it, or give the server a chat template that renders tools."
        )
    if arm.load.pin_slots and not (server.engine.has_slots and server.resolved.slots):
        raise UserError(f"load.pin_slots needs llama.cpp's slots, which {server.engine.name} lacks: remove it.")
    for request in plan.longest[: 1 if server.config.url else None]:
        await checks.require_fit(arm.name, request)


async def _one_pass(
    arm: Arm, conversations: list[Conversation], plan: Plan, checks: Checks, store: Store, bar: Bar, result: Pass
) -> None:
    server = checks.server
    tally, collector = Tally(store.add), Collector(server)
    await collector.scrape(0)
    trial = Trial(arm, result.repeat, server, tally.add)
    work_per_turn = plan.work_tokens / sum(len(conversation.turns) for conversation in conversations)

    async def after_turn() -> None:
        bar.advance(work_per_turn)
        if not arm.load.overlapping:
            await collector.scrape_if_due(trial)

    watcher = asyncio.create_task(collector.watch(trial) if arm.load.overlapping else asyncio.sleep(0))
    try:
        await replay(trial, conversations, after_turn)
    finally:
        watcher.cancel()
        result.duration_s = round(trial.elapsed_s, 6)
    await collector.finish(trial, tally, result)
    if tally.failed:
        result.status, result.error = ("failed", f"{tally.failed} requests failed, first with: {tally.first_error}")
    elif tally.least_cached_tokens is not None and checks.contaminated(tally.least_cached_tokens):
        result.status = "failed"
        result.error = f"contaminated: even its coldest request had {tally.least_cached_tokens:,} cached tokens"


def _describe(server: Server, checks: Checks) -> Json:
    engine, resolved = server.engine, asdict(server.resolved)
    launched = server.command is not None
    return {
        **resolved,
        "engine": engine.name,
        "model": engine.model.name if launched else engine.served_name,
        "url": server.config.url,
        "device": engine.device if launched else None,
        "command": server.command and server.command.argv,
        "env": server.command and server.command.env,
        "template": hashlib.sha256(engine.template.encode()).hexdigest()[:12] if launched and engine.template else None,
        "rankable": launched and (engine.ranked_on_cpu or engine.device != "cpu"),
        "context": server.known_context,
        "reports_cached": checks.reports_cached,
        "renders_tools": checks.renders_tools,
        "unrelated_cached_tokens": checks.unrelated_cached_tokens,
        "notes": [*resolved["notes"], *checks.notes],
    }
