"""Runs each server's group of arms as a Ray task, and streams its lines back. No file system is shared."""

import importlib
import logging
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.event_loop import run_loop
from prefixbench.core.messages import Json
from prefixbench.engines.user_flags import UserFlags
from prefixbench.results.lines import Line, PassResult
from prefixbench.results.store import Store
from prefixbench.runner.group import Group
from prefixbench.runner.live import live_testbed
from prefixbench.runner.loop import run_server


@dataclass(frozen=True)
class _Description:
    server: str
    description: Json


@dataclass(frozen=True)
class _LogFile:
    name: str
    content: bytes


Shipment = Line | _Description | _LogFile  # what a worker sends back
BATCH_S = 1.0
PARALLEL_FLAGS = ("--tensor-parallel-size", "-tp", "--tp-size", "--tp")


class _Outbox(queue.SimpleQueue[Shipment]):
    def add(self, line: Line) -> None:
        self.put(line)

    def describe_server(self, name: str, description: Json) -> None:
        self.put(_Description(name, description))


def _on_worker(group: Group) -> Iterator[list[Shipment] | Exception]:
    outbox, done = _Outbox(), threading.Event()
    with tempfile.TemporaryDirectory(prefix="prefixbench-") as logs:
        pool = ThreadPoolExecutor(1)
        work = pool.submit(run_loop, run_server(group, live_testbed, Path(logs), outbox, shows_bar=False))
        work.add_done_callback(lambda _: done.set())
        while not done.wait(BATCH_S) or not outbox.empty():
            yield [outbox.get() for _ in range(outbox.qsize())]
        yield [_LogFile(log.name, log.read_bytes()) for log in Path(logs).iterdir()]
    error = work.exception()
    if isinstance(error, RunError | UserError):
        yield error
    else:
        work.result()


def _reservation(group: Group, nodes: list[Json]) -> dict[str, float]:
    """A server on GPUs takes as many as it needs. One on a CPU takes a whole node, so that nothing skews its times."""
    config, resources = group.config, [node["Resources"] for node in nodes if node["Alive"]]
    if config.url:
        return {"num_cpus": 1}
    most_gpus = max(each.get("GPU", 0) for each in resources)
    if not most_gpus:
        return {"num_cpus": max(each.get("CPU", 0) for each in resources)}
    gpus = len(config.members()) * (UserFlags(config.args).number(*PARALLEL_FLAGS) or 1)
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
    cluster = _Cluster(ray, store, fail)
    try:
        cluster.run(groups)
    finally:
        cluster.cancel()
        if ours:
            ray.shutdown()


class _Cluster:
    """Starts a task for each group, and stores what the tasks send back."""

    def __init__(self, ray: Any, store: Store, fail: Callable[[Group, Exception], None]) -> None:
        self._ray, self._store, self._fail = ray, store, fail
        self._task = ray.remote(max_retries=0, max_calls=1)(_on_worker)
        self._running: dict[Any, Group] = {}  # by its stream
        self._retried: set[str] = set()

    def run(self, groups: list[Group]) -> None:
        waiting = list(groups)
        while self._running or waiting:
            for group in list(waiting):
                # Attached servers may be one and the same, so their groups run one after another.
                if not (group.config.url and any(other.config.url for other in self._running.values())):
                    waiting.remove(group)
                    self._start(group)
            ready_streams, _ = self._ray.wait(list(self._running), timeout=BATCH_S)
            for stream in ready_streams:
                if not self._receive(stream):
                    del self._running[stream]

    def cancel(self) -> None:
        for stream in self._running:
            self._ray.cancel(stream, force=True)

    def _start(self, group: Group) -> None:
        stream = self._task.options(**_reservation(group, self._ray.nodes())).remote(group)
        self._running[stream] = group

    def _receive(self, stream: Any) -> bool:
        """Stores the stream's next shipments. Gives whether more can come."""
        group, exceptions = self._running[stream], self._ray.exceptions
        try:
            shipments = self._ray.get(next(stream))
            if isinstance(shipments, Exception):
                raise shipments
            for shipment in shipments:
                self._keep(shipment)
            return True
        except StopIteration:
            pass
        except (RunError, UserError) as error:
            self._fail(group, error)
        except exceptions.RayTaskError as error:
            self._fail(group, RunError(f"The worker failed: {str(error.cause)[:400]}"))
        except exceptions.RayError as error:
            self._start_again(group, error)
        return False

    def _keep(self, shipment: Shipment) -> None:
        if isinstance(shipment, _Description):
            self._store.describe_server(shipment.server, shipment.description)
        elif isinstance(shipment, _LogFile):
            with (self._store.folder / Path(shipment.name).name).open("ab") as log:
                log.write(shipment.content)
        else:
            self._store.add(shipment)
            if isinstance(shipment, PassResult):
                say(f"{shipment.arm}: {shipment.status}")

    def _start_again(self, group: Group, error: Exception) -> None:
        """Runs a lost worker's unfinished arms once more, from their start."""
        if group.name in self._retried:
            self._fail(group, RunError(f"Its worker was lost twice ({type(error).__name__})."))
            return
        self._retried.add(group.name)
        passes = [(arm, repeat) for arm, repeat in group.passes if (arm.name, repeat) not in self._store.finished]
        places = {(arm.name, repeat) for arm, repeat in passes}
        self._store.set_aside(lambda arm, repeat: (arm, repeat) in places)
        if passes:
            say(f"The worker of {group.name} was lost: {len(passes)} arms start again, cold")
            self._start(replace(group, passes=passes, progress={}))
