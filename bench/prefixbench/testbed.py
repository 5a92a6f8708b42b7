"""What the core loop needs of a server, live or simulated."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from prefixbench.chat import Json, Request
from prefixbench.config import ServerConfig
from prefixbench.engines import Engine
from prefixbench.engines.base import Resolved
from prefixbench.errors import UserError
from prefixbench.experiment import Arm
from prefixbench.misses.explanation import arm_ledger
from prefixbench.misses.ledger import Ledger
from prefixbench.plan import Plan
from prefixbench.records import Line
from prefixbench.trial import Trial


class Testbed(Protocol):
    context: int
    slots: int | None  # None where requests cannot be sent to a slot

    async def count_tokens(self, request: Request) -> int | None: ...

    async def require_possible(self, arm: Arm, plan: Plan) -> None: ...

    def describe(self) -> Json: ...

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Trial: ...

    def cold_start(self, trial: Trial) -> AbstractAsyncContextManager[None]:
        """Gives the trial a backend with an empty cache, for one round."""

    def measuring(self, trial: Trial) -> AbstractAsyncContextManager[None]:
        """Runs the trial's stopwatch, and watches the server meanwhile."""

    async def finish(self, trial: Trial) -> None:
        """Completes `trial.result`, and writes the ledger."""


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


async def write_ledger(new_ledger: Callable[[], Ledger], trial: Trial) -> None:
    try:
        lines = await arm_ledger(new_ledger, trial.tally.prompts, trial.tally.records)
    except UserError as error:
        trial.result.warnings.append(f"It has no ledger. {error}")
        return
    for line in lines:
        trial.write(line)
