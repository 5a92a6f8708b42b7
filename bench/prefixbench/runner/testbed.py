"""What the core loop needs of a server, live or simulated."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.requests import Request
from prefixbench.misses.explanation import arm_ledger
from prefixbench.misses.ledger import Ledger
from prefixbench.results.lines import Line
from prefixbench.results.meta import ServerDescription
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.rehearsal import Rehearsal


class Testbed(Protocol):
    context: int
    slots: int | None  # None where requests cannot be sent to a slot

    async def count_tokens(self, request: Request) -> int | None: ...

    async def require_possible(self, arm: Arm, rehearsal: Rehearsal) -> None: ...

    def describe(self) -> ServerDescription: ...

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Pass: ...

    def cold_start(self, arm_pass: Pass) -> AbstractAsyncContextManager[None]:
        """Gives the arm_pass a backend with an empty cache, for one round."""

    def measuring(self, arm_pass: Pass) -> AbstractAsyncContextManager[None]:
        """Runs the arm_pass's stopwatch, and watches the server meanwhile."""

    async def finish(self, arm_pass: Pass) -> None:
        """Completes `arm_pass.result`, and writes the ledger."""


Opener = Callable[[ServerConfig, Path], AbstractAsyncContextManager[Testbed]]


async def write_ledger(new_ledger: Callable[[], Ledger], arm_pass: Pass) -> None:
    tally, resends_openings = arm_pass.tally, arm_pass.arm.workload.kind != "command"
    try:
        lines = await arm_ledger(new_ledger, tally.prompts, tally.records, resends_openings=resends_openings)
    except UserError as error:
        arm_pass.result.warnings.append(f"It has no ledger. {error}")
        return
    for line in lines:
        arm_pass.write(line)
