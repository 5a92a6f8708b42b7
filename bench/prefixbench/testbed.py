"""Live servers as the runner sees them: checked once, then made cold and measured for each arm."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from prefixbench.chat import Conversation, Json
from prefixbench.checks import Checks
from prefixbench.collector import Collector, Tally
from prefixbench.config import ServerConfig
from prefixbench.engines.guard import without_paths
from prefixbench.errors import RunError, UserError
from prefixbench.experiment import Arm
from prefixbench.plan import Plan
from prefixbench.records import Line, Pass
from prefixbench.replay import replay
from prefixbench.server import Server
from prefixbench.session import ServerLostError, Trial


class Testbed(Protocol):
    @property
    def context(self) -> int: ...

    @property
    def slots(self) -> int | None:
        """None where requests cannot be sent to a slot."""

    async def require_possible(self, arm: Arm, plan: Plan) -> None: ...

    def describe(self) -> Json: ...

    async def run_pass(
        self,
        arm: Arm,
        conversations: Sequence[Conversation],
        result: Pass,
        write: Callable[[Line], None],
        on_turn: Callable[[], None],
    ) -> None:
        """Replays the arm once from a cold start, and fills `result` in."""


@asynccontextmanager
async def live_testbed(config: ServerConfig, log: Path) -> AsyncIterator[Testbed]:
    async with Server(config, log) as server:
        checks = Checks(server)
        await checks.before_run()
        yield Live(server, checks)


class Live:
    def __init__(self, server: Server, checks: Checks) -> None:
        self.server, self.checks = server, checks
        self.context = server.context
        self.slots = server.resolved.slots if server.engine.has_slots else None
        self._lost = False

    async def require_possible(self, arm: Arm, plan: Plan) -> None:
        if self.checks.renders_tools is False and arm.strategy.build().needs_rendered_tools:
            raise UserError(
                f"This server leaves tools out of the prompt, so {arm.name} would measure nothing: "
                "remove it, or give the server a chat template that renders tools."
            )
        for request in plan.longest[: 1 if self.server.config.url else None]:
            await self.checks.require_fit(arm.name, request)

    async def run_pass(
        self,
        arm: Arm,
        conversations: Sequence[Conversation],
        result: Pass,
        write: Callable[[Line], None],
        on_turn: Callable[[], None],
    ) -> None:
        server, tally = self.server, Tally(write)
        try:
            if self._lost and server.process:
                await server.restart()
            self._lost = False
            result.cold = await self.checks.cold_start()
            await self._measure(arm, conversations, result, tally, on_turn)
        except (RunError, ServerLostError) as error:
            self._lost = True
            await asyncio.sleep(0.2)  # for the last lines of its log
            died = isinstance(error, ServerLostError) and server.process and not server.process.alive
            cause = server.process.failure("The server died") if died and server.process else error
            result.fail(without_paths(str(cause)))
            return
        if tally.least_cached_tokens is not None and self.checks.contaminated(tally.least_cached_tokens):
            result.fail(f"contaminated: even its coldest request had {tally.least_cached_tokens:,} cached tokens")
        elif tally.failed:
            result.fail(f"{tally.failed} requests failed, first with: {tally.first_error}")

    async def _measure(
        self, arm: Arm, conversations: Sequence[Conversation], result: Pass, tally: Tally, on_turn: Callable[[], None]
    ) -> None:
        collector = Collector(self.server)
        await collector.start()
        trial = Trial(arm, result.repeat, self.server, tally.add)

        async def after_turn() -> None:
            on_turn()
            if not arm.load.overlapping:
                await collector.scrape_if_due(trial)

        watcher = asyncio.create_task(collector.watch(trial) if arm.load.overlapping else asyncio.sleep(0))
        try:
            endings = await replay(trial, conversations, after_turn)
        finally:
            watcher.cancel()
            result.duration_s = round(trial.elapsed_s, 6)
        await collector.finish(trial, tally, result)
        for ending in endings:
            await ending.score()

    def describe(self) -> Json:
        server, checks = self.server, self.checks
        engine, launched = server.engine, server.command is not None
        template = engine.template if launched else None
        return {
            **asdict(server.resolved),
            "engine": engine.name,
            "model": engine.model.name if launched else engine.served_name,
            "url": server.config.url,
            "device": engine.device if launched else None,
            "command": server.command and server.command.argv,
            "env": server.command and server.command.env,
            "template": hashlib.sha256(template.encode()).hexdigest()[:12] if template else None,
            "rankable": launched and (engine.ranked_on_cpu or engine.device != "cpu"),
            "context": server.known_context,
            "reports_cached": checks.reports_cached,
            "renders_tools": checks.renders_tools,
            "unrelated_cached_tokens": checks.unrelated_cached_tokens,
            "notes": [*server.resolved.notes, *checks.notes],
        }
