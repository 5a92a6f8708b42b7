"""Runs each server's group of arms as a Ray task, and streams its lines back. No file system is shared."""

import importlib
import logging
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.event_loop import run_loop
from prefixbench.core.messages import Json
from prefixbench.results.lines import Line, PassResult
from prefixbench.results.store import Store
from prefixbench.runner.group import Group
from prefixbench.runner.live import live_testbed
from prefixbench.runner.loop import run_server
from prefixbench.servers.server import checked_engine

Message = Line | tuple[str, str, Any]  # a line, ("server", name, description) or ("log", file name, bytes)
BATCH_S = 1.0
PARALLEL_FLAGS = ("--tensor-parallel-size", "-tp", "--tp-size", "--tp")


class _Outbox(queue.SimpleQueue[Message]):
    def add(self, line: Line) -> None:
        self.put(line)

    def describe_server(self, name: str, description: Json) -> None:
        self.put(("server", name, description))


def _on_worker(group: Group) -> Iterator[list[Message] | Exception]:
    outbox, done = _Outbox(), threading.Event()
    with tempfile.TemporaryDirectory(prefix="prefixbench-") as logs:
        pool = ThreadPoolExecutor(1)
        work = pool.submit(run_loop, run_server(group, live_testbed, Path(logs), outbox, shows_bar=False))
        work.add_done_callback(lambda _: done.set())
        while not done.wait(BATCH_S) or not outbox.empty():
            yield [outbox.get() for _ in range(outbox.qsize())]
        yield [("log", log.name, log.read_bytes()) for log in Path(logs).iterdir()]
    if isinstance(error := work.exception(), RunError | UserError):
        yield error
    else:
        work.result()


def _reservation(group: Group, nodes: list[Json]) -> dict[str, float]:
    """A server on GPUs takes as many as it needs. One on a CPU takes a whole node, so that nothing skews its times."""
    config, resources = group.config, [node["Resources"] for node in nodes if node["Alive"]]
    if config.url:
        return {"num_cpus": 1}
    if not (most_gpus := max(each.get("GPU", 0) for each in resources)):
        return {"num_cpus": max(each.get("CPU", 0) for each in resources)}
    gpus = len(config.members()) * (checked_engine(config, launching=False).user_number(*PARALLEL_FLAGS) or 1)
    return {"num_cpus": 1, "num_gpus": min(gpus, most_gpus)}


def run_on_ray(address: str, groups: list[Group], store: Store, fail: Callable[[Group, Exception], None]) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        ray: Any = importlib.import_module("ray")
    except ImportError:
        raise UserError("--ray needs Ray: install prefixbench with its extra, as '.[ray]'.") from None
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError):
        raise UserError(f"No Ray cluster answers at '{address}': start one with `ray start --head`.") from None
    task = ray.remote(max_retries=0, max_calls=1)(_on_worker)
    streams: dict[Any, tuple[Group, bool]] = {}
    waiting = list(groups)

    def start(group: Group, is_retry: bool) -> None:
        streams[task.options(**_reservation(group, ray.nodes())).remote(group)] = group, is_retry

    try:
        while streams or waiting:
            # Attached servers may be one and the same, so their groups run one after another.
            for group in list(waiting):
                if not (group.config.url and any(other.config.url for other, _ in streams.values())):
                    start(waiting.pop(waiting.index(group)), False)
            for stream in ray.wait(list(streams), timeout=BATCH_S)[0]:
                group, is_retry = streams[stream]
                try:
                    _receive(ray.get(next(stream)), store)
                    continue
                except StopIteration:
                    pass
                except (RunError, UserError) as error:
                    fail(group, error)
                except ray.exceptions.RayTaskError as error:
                    fail(group, RunError(f"The worker failed: {str(error.cause)[:400]}"))
                except ray.exceptions.RayError as error:
                    if is_retry:
                        fail(group, RunError(f"Its worker was lost twice ({type(error).__name__})."))
                    elif rest := _rest_of(group, store):
                        say(f"The worker of {group.name} was lost: {len(rest.passes)} arms start again, cold")
                        start(rest, True)
                del streams[stream]
    finally:
        for stream in streams:
            ray.cancel(stream, force=True)
        if ours:
            ray.shutdown()


def _rest_of(group: Group, store: Store) -> Group | None:
    passes = [(arm, repeat) for arm, repeat in group.passes if (arm.name, repeat) not in store.finished]
    names = {(arm.name, repeat) for arm, repeat in passes}
    store.set_aside(lambda arm, repeat: (arm, repeat) in names)
    return replace(group, passes=passes, progress={}) if passes else None


def _receive(messages: list[Message] | Exception, store: Store) -> None:
    if isinstance(messages, Exception):
        raise messages
    for message in messages:
        if isinstance(message, Line):
            store.add(message)
            if isinstance(message, PassResult):
                say(f"{message.arm}: {message.status}")
        elif message[0] == "server":
            store.describe_server(*message[1:])
        else:
            with (store.folder / Path(message[1]).name).open("ab") as log:
                log.write(message[2])
