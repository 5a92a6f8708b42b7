"""Runs the arms that share a server. It needs no run folder, so it can run on another machine."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from prefixbench import hardware
from prefixbench.chat import Conversation, Json
from prefixbench.config import ServerConfig
from prefixbench.console import say
from prefixbench.errors import UserError
from prefixbench.experiment import Arm
from prefixbench.plan import Plan, plan_arm
from prefixbench.progress import Bar
from prefixbench.records import Line, Pass
from prefixbench.testbed import Task, Testbed
from prefixbench.workloads import Workload

Opener = Callable[[ServerConfig, Path], AbstractAsyncContextManager[Testbed]]


class Sink(Protocol):
    def add(self, line: Line) -> None: ...

    def describe_server(self, name: str, description: Json) -> None: ...


@dataclass(frozen=True)
class Group:
    name: str
    config: ServerConfig
    passes: list[tuple[Arm, int]]  # each arm and repeat that is left to run
    scripts: dict[Workload, list[Conversation]]

    async def run(self, opener: Opener, logs: Path, sink: Sink, shows_bar: bool = True) -> None:
        async with opener(self.config, logs / f"{self.name}.log") as testbed:
            notes: list[str] = []
            scripts = {
                workload: await workload.fitted(conversations, testbed.context, testbed.count_tokens, notes.append)
                for workload, conversations in self.scripts.items()
            }
            plans: dict[str, Plan] = {}
            for arm, _ in self.passes:
                if arm.load.pin_slots and not testbed.slots:
                    raise UserError("load.pin_slots needs llama.cpp's slots, which this server lacks: remove it.")
                if arm.name not in plans:
                    plans[arm.name] = await plan_arm(arm, scripts[arm.workload], testbed.context)
                    await testbed.require_possible(arm, plans[arm.name])
            description, machine = testbed.describe(), hardware.summary()
            sink.describe_server(self.name, description | {"notes": [*description["notes"], *notes]})
            with Bar(sum(plans[arm.name].work_tokens for arm, _ in self.passes), len(self.passes), shows_bar) as bar:
                for arm, repeat in self.passes:
                    bar.begin(arm.name)
                    result, conversations = Pass(arm=arm.name, repeat=repeat, hardware=machine), scripts[arm.workload]
                    step = plans[arm.name].work_tokens / sum(len(each.turns) for each in conversations)
                    if arm.strategy.build().needs_second_slot and (testbed.slots or 0) < 2:
                        result.status, result.warnings = "skipped", ["Skipped, as it needs two llama.cpp slots."]
                    else:
                        await testbed.run_pass(Task(arm, conversations, result, sink.add, partial(bar.advance, step)))
                    sink.add(result)
                    if result.error:
                        say(f"{arm.name} failed: {result.error}")
