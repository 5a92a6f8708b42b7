"""Live servers as the runner sees them: checked once, then made cold and measured for each arm."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from prefixbench.chat import Conversation, Json, Request, user
from prefixbench.checks import Checks
from prefixbench.collector import Collector, Tally
from prefixbench.config import ServerConfig
from prefixbench.engines import Engine
from prefixbench.engines.base import Resolved
from prefixbench.errors import RunError, UserError
from prefixbench.experiment import Arm
from prefixbench.fleet import Fleet, fleet_of
from prefixbench.guard import without_paths
from prefixbench.lag import LagMeter
from prefixbench.misses.explanation import arm_ledger, cache_facts
from prefixbench.misses.ledger import Ledger
from prefixbench.plan import Plan
from prefixbench.prefix import Tokens
from prefixbench.records import Line, Pass
from prefixbench.replay import replay
from prefixbench.server import Server
from prefixbench.session import ServerLostError, Trial


@dataclass(frozen=True)
class Task:
    """One repeat of an arm, to be run from a cold start."""

    arm: Arm
    conversations: Sequence[Conversation]
    result: Pass
    write: Callable[[Line], None]
    on_turn: Callable[[], None]


class Testbed(Protocol):
    context: int
    slots: int | None  # None where requests cannot be sent to a slot

    async def count_tokens(self, request: Request) -> int | None: ...

    async def require_possible(self, arm: Arm, plan: Plan) -> None: ...

    def describe(self) -> Json: ...

    async def run_pass(self, task: Task) -> None:
        """Fills `task.result` in."""


def description(engine: Engine, resolved: Resolved, own: bool) -> Json:
    """What run.json says of a server. Of one that is not our own, less is known."""
    template = engine.template if own else None
    return {
        **asdict(resolved),
        "engine": engine.name,
        "model": engine.model.name if own else engine.served_name,
        "url": engine.config.url,
        "replicas": engine.replicas,
        "device": engine.device if own else None,
        "template": hashlib.sha256(template.encode()).hexdigest()[:12] if template else None,
        "rankable": own and (engine.ranked_on_cpu or engine.device != "cpu"),
        "needs_checkpoints": own and engine.model.needs_checkpoints,
        "command": None,
    }


async def write_ledger(new_ledger: Callable[[], Ledger], tally: Tally, task: Task) -> None:
    try:
        lines = await arm_ledger(new_ledger, tally.prompts, tally.records)
    except UserError as error:
        task.result.warnings.append(f"It has no ledger. {error}")
        return
    for line in lines:
        task.write(line)


@asynccontextmanager
async def live_testbed(config: ServerConfig, log: Path) -> AsyncIterator[Testbed]:
    async with AsyncExitStack() as stack:
        replicas = []
        for number, member in enumerate(config.members()):
            own_log = log.with_stem(f"{log.stem}-replica-{number}") if number else log
            replicas.append(Checks(await stack.enter_async_context(Server(member, own_log, number))))
            await replicas[-1].before_run()
        if len({(each.server.engine.name, each.server.engine.served_name) for each in replicas}) > 1:
            raise UserError("The replicas differ in engine or model: list only copies of one server.")
        yield Live(replicas, log.with_stem(f"{log.stem}-router"))


class Live:
    def __init__(self, replicas: list[Checks], router_log: Path) -> None:
        self.replicas, self.servers = replicas, [checks.server for checks in replicas]
        self.checks, self.server = replicas[0], self.servers[0]
        self.context, self.slots = min(server.context for server in self.servers), self.server.slots
        self._router_log = router_log
        self._lost = False

    async def count_tokens(self, request: Request) -> int | None:
        return await self.server.count_tokens(request)

    async def require_possible(self, arm: Arm, plan: Plan) -> None:
        if self.checks.renders_tools is False and arm.strategy.build().needs_rendered_tools:
            raise UserError(
                f"This server leaves tools out of the prompt, so {arm.name} would measure nothing: "
                "remove it, or give the server a chat template that renders tools."
            )
        if arm.load.pin_slots and arm.server.router == "sglang-router":
            raise UserError("sglang-router drops the field that pins a slot: remove load.pin_slots.")
        for request in plan.longest[: 1 if self.server.config.url else None]:
            await self.checks.require_fit(arm.name, request)

    async def run_pass(self, task: Task) -> None:
        result, tally = task.result, Tally(task.write, task.arm.ledger and self.checks.reports_cached)
        try:
            for server in self.servers if self._lost and self.server.process else ():
                await server.restart()
            self._lost = False
            resets = [await checks.cold_start() for checks in self.replicas]
            result.cold = "unverified" if "unverified" in resets else resets[0]
            async with fleet_of(self.servers, task.arm.server, self._router_log) as fleet:
                await self._measure(task, fleet, tally)
        except (RunError, ServerLostError) as error:
            self._lost = True
            await asyncio.sleep(0.2)  # for the last lines of its log
            dead = [server.process for server in self.servers if server.process and not server.process.alive]
            cause = dead[0].failure("The server died") if dead and isinstance(error, ServerLostError) else error
            result.fail(without_paths(str(cause)))
            return
        if tally.least_cached_tokens is not None and self.checks.contaminated(tally.least_cached_tokens):
            result.fail(f"contaminated: even its coldest request had {tally.least_cached_tokens:,} cached tokens")
            return
        if tally.failed:
            result.fail(f"{tally.failed} requests failed, first with: {tally.first_error}")
        if tally.keeps_lines:
            await write_ledger(await self._ledger(), tally, task)

    async def _measure(self, task: Task, fleet: Fleet, tally: Tally) -> None:
        load, result = task.arm.load, task.result
        collector, meter = Collector(self.servers), LagMeter()
        await collector.start()
        # Someone else's server may expire its cache during a pause.
        alone = self.server.process is not None and not load.competing
        trial = Trial(task.arm, result.repeat, fleet, tally.add, skips_idle_time=alone)

        async def after_turn() -> None:
            task.on_turn()
            if not load.overlapping:
                await collector.scrape_if_due(trial)

        watchers = [
            asyncio.create_task(w) for w in ((collector.watch(trial), meter.watch()) if load.overlapping else ())
        ]
        try:
            endings = await replay(trial, task.conversations, after_turn)
        finally:
            for watcher in watchers:
                watcher.cancel()
            result.duration_s = round(trial.elapsed_s, 6)
        meter.judge(result, tally.ttfts_s)
        await collector.finish(trial, tally, result)
        for ending in endings:
            await ending.score()

    async def _ledger(self) -> Callable[[], Ledger]:
        async def tokenise(requests: Sequence[Request]) -> list[Tokens]:
            found = [tokens for request in requests if (tokens := await self.server.tokens(request))]
            if len(found) < len(requests):
                raise UserError("The server refused to tokenise a request.")
            return found

        can_count = await self.server.tokens(Request([user("x")]))
        facts = cache_facts(self.describe())
        return partial(Ledger, facts, self.server.engine.prompter, tokenise if can_count else None)

    def describe(self) -> Json:
        server, checks = self.server, self.checks
        return {
            **description(server.engine, server.resolved, server.command is not None),
            "command": server.command and server.command.argv,
            "env": server.command and server.command.env,
            "context": server.known_context,
            "reports_cached": checks.reports_cached,
            "renders_tools": checks.renders_tools,
            "unrelated_cached_tokens": checks.unrelated_cached_tokens,
            "notes": [*server.resolved.notes, *checks.notes],
        }
