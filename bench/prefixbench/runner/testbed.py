"""What the core loop needs of a server, live or simulated."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.engines import Engine
from prefixbench.engines.base import Resolved
from prefixbench.misses.explanation import arm_ledger
from prefixbench.misses.ledger import Ledger
from prefixbench.results.lines import Line
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.rehearsal import Rehearsal


class Testbed(Protocol):
    context: int
    slots: int | None  # None where requests cannot be sent to a slot

    async def count_tokens(self, request: Request) -> int | None: ...

    async def require_possible(self, arm: Arm, rehearsal: Rehearsal) -> None: ...

    def describe(self) -> Json: ...

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Pass: ...

    def cold_start(self, arm_pass: Pass) -> AbstractAsyncContextManager[None]:
        """Gives the arm_pass a backend with an empty cache, for one round."""

    def measuring(self, arm_pass: Pass) -> AbstractAsyncContextManager[None]:
        """Runs the arm_pass's stopwatch, and watches the server meanwhile."""

    async def finish(self, arm_pass: Pass) -> None:
        """Completes `arm_pass.result`, and writes the ledger."""


Opener = Callable[[ServerConfig, Path], AbstractAsyncContextManager[Testbed]]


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
        "has_windows": own and engine.model.needs_checkpoints and bool(engine.model.shape.window_layers),
        "command": None,
    }


async def write_ledger(new_ledger: Callable[[], Ledger], arm_pass: Pass) -> None:
    try:
        lines = await arm_ledger(new_ledger, arm_pass.tally.prompts, arm_pass.tally.records)
    except UserError as error:
        arm_pass.result.warnings.append(f"It has no ledger. {error}")
        return
    for line in lines:
        arm_pass.write(line)
