"""A cache model in place of the server, on a virtual clock."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.requests import Request
from prefixbench.core.room import require_room
from prefixbench.engines.setup import Setup
from prefixbench.misses.explanation import cache_facts
from prefixbench.misses.ledger import Ledger
from prefixbench.models import default_model
from prefixbench.results.lines import Line
from prefixbench.results.meta import ServerDescription
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.rehearsal import Rehearsal
from prefixbench.runner.testbed import Testbed, write_ledger
from prefixbench.simulator.prompts import SharedPrompts
from prefixbench.simulator.server import SimulatedServer

if TYPE_CHECKING:
    from prefixbench.simulator.timing import Timing


@asynccontextmanager
async def simulated_testbed(
    timing: "Timing | None", shared: SharedPrompts, config: ServerConfig, log: Path
) -> AsyncIterator[Testbed]:
    yield Simulated(config, timing, shared)


class Simulated:
    """A simulated server as the core loop sees it."""

    def __init__(self, config: ServerConfig, timing: "Timing | None", shared: SharedPrompts) -> None:
        if config.url:
            raise UserError("simulate takes no url: name the engine and the model.")
        setup = Setup(config.model_copy(update={"model": config.model or default_model(False, config.device)}))
        setup.check()
        self._prompts, self._has_summaries = shared.of(setup), False
        self._server, self._is_timed = SimulatedServer(setup, timing, self._prompts), timing is not None
        self.context, self.slots = self._server.context, self._server.slots

    async def count_tokens(self, request: Request) -> int:
        return len(self._prompts.of(request))

    async def require_possible(self, arm: Arm, rehearsal: Rehearsal) -> None:
        if arm.scripted_summary_tokens is None and rehearsal.asks_model:
            raise UserError(f"No model can write the summaries of {arm.name} here: add --set summaries=scripted.")
        self._has_summaries |= rehearsal.asks_model
        for request in rehearsal.longest:
            extra_tokens = request.max_tokens + self._server.setup.facts.output_margin_tokens
            require_room(arm.name, len(self._prompts.of(request)) + extra_tokens, self.context)

    def describe(self) -> ServerDescription:
        description = self._server.describe()
        if self._has_summaries:
            description["notes"].append("No model writes summaries here: each is a stand-in of summary_tokens tokens.")
        return description

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Pass:
        arm_pass = Pass(arm, repeat, write, asyncio.get_running_loop().time)
        arm_pass.tally.keeps_lines = arm.ledger
        arm_pass.backend, arm_pass.is_timed, arm_pass.has_model = self._server, self._is_timed, False
        return arm_pass

    @asynccontextmanager
    async def cold_start(self, arm_pass: Pass) -> AsyncIterator[None]:
        self._server.cold_start(arm_pass.arm.server.routing)
        arm_pass.result.cold = "simulated"
        yield

    @asynccontextmanager
    async def measuring(self, arm_pass: Pass) -> AsyncIterator[None]:
        arm_pass.stopwatch.start()
        yield
        arm_pass.stopwatch.stop()

    async def finish(self, arm_pass: Pass) -> None:
        arm_pass.result.duration_s = round(arm_pass.elapsed_s, 6) if self._is_timed else None
        if arm_pass.arm.ledger:
            facts, prompts = cache_facts(self.describe()), self._prompts
            await write_ledger(partial(Ledger, facts, prompts.prompter, prompts.of_all), arm_pass)
