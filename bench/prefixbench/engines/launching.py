"""The part of an engine that installs and starts its server."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from prefixbench.core import hardware
from prefixbench.engines.command import Command
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.speaking import Speaker
from prefixbench.wire.client import Client

Reset = Literal["flush", "salt", "restart", "nonce"]
SHARED_GPU_MEMORY = 0.85


class Launcher(ABC):
    ready_path = "/health"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def check(self) -> None:
        """Refuses a launch that this machine cannot do."""
        return

    @abstractmethod
    def command(self, port: int, scratch: Path) -> Command:
        """Installs what is missing. The user's `args` are added afterwards."""

    async def ready(self, client: Client, speaker: Speaker) -> bool:
        return await client.call(self.ready_path) is not None

    async def wants_relaunch(self, client: Client, speaker: Speaker) -> bool:
        """Gives True when a look at the running server has changed `command`."""
        return False

    def completed(self, resolved: Resolved, log: Path) -> Resolved:
        """Adds to the server's answers what only its launch and its log tell."""
        return resolved

    def resets(self) -> tuple[Reset, ...]:
        """Lists the ways to a cold cache, best first."""
        return ("restart",)


def own_gpus(setup: Setup) -> dict[str, str]:
    """Replicas divide the GPUs among them, or share them if there are too few."""
    ids = hardware.gpu_ids()
    if setup.replicas == 1 or not ids:
        return {}
    each = max(1, len(ids) // setup.replicas)
    first = setup.replica * each % len(ids)
    return {"CUDA_VISIBLE_DEVICES": ",".join(ids[first : first + each])}


def gpu_memory_share(setup: Setup) -> float | None:
    """Gives a share only where replicas share a GPU."""
    if setup.device != "cuda":
        return None
    sharers = math.ceil(setup.replicas / len(hardware.gpu_ids()))
    return round(SHARED_GPU_MEMORY / sharers, 2) if sharers > 1 else None


def cpu_threads(setup: Setup) -> int | None:
    """Gives a number only where replicas share the CPU."""
    if setup.replicas == 1 or setup.device != "cpu":
        return None
    return max(1, hardware.cores() // setup.replicas)


def by_template(template: str, choices: Iterable[tuple[str, str]]) -> str | None:
    """The first choice whose pattern is in the chat template."""
    return next((choice for pattern, choice in choices if re.search(pattern, template, re.DOTALL)), None)
