"""Live servers as the core loop sees them: checked once, then made cold and measured for each round."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.messages import user
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Request
from prefixbench.misses.explanation import cache_facts
from prefixbench.misses.ledger import Ledger
from prefixbench.results.lines import Line
from prefixbench.results.meta import ServerDescription
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.collector import Collector
from prefixbench.runner.experiment import Arm
from prefixbench.runner.rehearsal import Rehearsal
from prefixbench.runner.session import ServerLostError
from prefixbench.runner.testbed import Testbed, write_ledger
from prefixbench.servers.checks import Checks
from prefixbench.servers.fleet import fleet_of
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.opening import new_server


@asynccontextmanager
async def live_testbed(config: ServerConfig, log: Path) -> AsyncIterator[Testbed]:
    async with AsyncExitStack() as stack:
        replicas = []
        for number, member in enumerate(config.members()):
            own_log = log.with_stem(f"{log.stem}-replica-{number}") if number else log
            replicas.append(Checks(await stack.enter_async_context(new_server(member, own_log, number))))
            await replicas[-1].before_run()
        if len({(each.server.facts.name, each.server.served_name) for each in replicas}) > 1:
            raise UserError("The replicas differ in engine or model: list only copies of one server.")
        yield Live(replicas, log.with_stem(f"{log.stem}-router"))


class Live:
    def __init__(self, replicas: list[Checks], router_log: Path) -> None:
        self.replicas, self.servers = replicas, [checks.server for checks in replicas]
        self.checks, self.server = replicas[0], self.servers[0]
        self.context, self.slots = min(server.context for server in self.servers), self.server.slots
        self._launched = [server for server in self.servers if isinstance(server, LaunchedServer)]
        self._router_log = router_log
        self._lost = False
        self._collectors: dict[Pass, Collector] = {}

    async def count_tokens(self, request: Request) -> int | None:
        return await self.server.count_tokens(request)

    async def require_possible(self, arm: Arm, rehearsal: Rehearsal) -> None:
        if self.checks.renders_tools is False and arm.strategy.build().needs_rendered_tools:
            raise UserError(
                f"This server leaves tools out of the prompt, so {arm.name} would measure nothing: "
                "remove it, or give the server a chat template that renders tools."
            )
        if arm.load.pin_slots and arm.server.router == "sglang-router":
            raise UserError("sglang-router drops the field that pins a slot: remove load.pin_slots.")
        # An attached server may have to run a prompt to count it, so it gets only one.
        longest = rehearsal.longest if self._launched else rehearsal.longest[:1]
        for request in longest:
            await self.checks.require_fit(arm.name, request, arm.workload.private)

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Pass:
        arm_pass = Pass(arm, repeat, write)
        arm_pass.tally.keeps_lines = arm.ledger and self.checks.reports_cached
        # Someone else's server may expire its cache during a pause.
        arm_pass.skips_idle_time = bool(self._launched) and not arm.load.competing
        self._collectors[arm_pass] = Collector(self.servers, arm_pass)
        return arm_pass

    @asynccontextmanager
    async def cold_start(self, arm_pass: Pass) -> AsyncIterator[None]:
        try:
            if self._lost:
                for server in self._launched:
                    await server.restart()
            self._lost = False
            resets = [await checks.cold_start(warms_up=not arm_pass.openings) for checks in self.replicas]
            arm_pass.result.cold = "unverified" if "unverified" in resets else resets[0]
            arm_pass.tally.least_cached_tokens = None
            async with fleet_of(self.servers, arm_pass.arm.server, self._router_log) as fleet:
                arm_pass.backend = fleet
                yield
        except (RunError, ServerLostError) as error:
            self._lost = True
            await asyncio.sleep(0.2)  # for the last lines of its log
            dead = [server.process for server in self._launched if not server.process.alive]
            if dead and isinstance(error, ServerLostError):
                raise dead[0].failure("The server died") from None
            raise
        coldest_tokens = arm_pass.tally.least_cached_tokens
        if coldest_tokens is not None and self.checks.contaminated(coldest_tokens):
            arm_pass.result.contaminated = True
            raise RunError(f"contaminated: even its coldest request had {coldest_tokens:,} cached tokens")

    def measuring(self, arm_pass: Pass) -> AbstractAsyncContextManager[None]:
        return self._collectors[arm_pass].measuring()

    async def finish(self, arm_pass: Pass) -> None:
        self._collectors.pop(arm_pass).finish()
        tally, result = arm_pass.tally, arm_pass.result
        if result.status != "ok":
            return
        if tally.failed:
            result.fail(f"{tally.failed} requests failed, first with: {tally.first_error}")
        if tally.keeps_lines:
            await write_ledger(await self._ledger(), arm_pass)

    async def _ledger(self) -> Callable[[], Ledger]:
        async def tokenise(requests: Sequence[Request]) -> list[Tokens]:
            found = [tokens for request in requests if (tokens := await self.server.tokens(request))]
            if len(found) < len(requests):
                raise UserError("The server refused to tokenise a request.")
            return found

        can_count = await self.server.tokens(Request([user("x")]))
        facts = cache_facts(self.describe())
        return partial(Ledger, facts, self.server.prompter, tokenise if can_count else None)

    def describe(self) -> ServerDescription:
        description, checks = self.server.describe(), self.checks
        description["context"] = self.server.known_context
        description["reports_cached"] = checks.reports_cached
        description["hits"] = checks.hits
        description["probe_tokens"] = checks.fixed_probe_tokens
        description["renders_tools"] = checks.renders_tools
        description["unrelated_cached_tokens"] = checks.unrelated_cached_tokens
        description["notes"] += checks.notes
        return description
