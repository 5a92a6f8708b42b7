"""The part of an engine that installs and starts its server."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from prefixbench.core import hardware
from prefixbench.engines import memory
from prefixbench.engines.command import Command
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.speaking import Speaker
from prefixbench.wire.client import Client

Reset = Literal["flush", "salt", "restart", "nonce"]
BFLOAT16_CAPABILITY = 8.0


class Launcher(ABC):
    ready_path = "/health"
    memory_flags: tuple[str, ...] = ()  # with one of these in server.args, memory is the user's to judge

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def check_machine(self) -> None:
        """Refuses a driver, toolchain or installed engine that cannot work. It does not look at the model."""
        return

    @abstractmethod
    def room_bytes(self) -> int | None:
        """Gives the memory of a GPU or Mac that is left for the weights and the cache, where that is known."""

    def check_memory(self) -> None:
        if self.setup.device == "cpu" or self.setup.flags.has(*self.memory_flags):
            return
        room_bytes, demand = self.room_bytes(), memory.demand_of(self.setup)
        if room_bytes is not None and demand:
            memory.require_fit(self.setup, demand, room_bytes)

    def check(self) -> None:
        """Refuses a model that this engine cannot serve here."""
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
    """Gives the environment in which a server sees its own GPUs, under the numbers that nvidia-smi gives them."""
    ids = memory.own_gpu_ids(setup)
    if not ids:
        return {}
    env = {"CUDA_VISIBLE_DEVICES": ",".join(ids)} if setup.replicas > 1 else {}
    if not os.environ.keys() & {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return env


def gpu_dtype(setup: Setup) -> str:
    """Gives the precision that vLLM and SGLang both get on a GPU. Left to themselves, they choose differently."""
    stored = setup.model.config.get("dtype") or setup.model.config.get("torch_dtype")
    capabilities = [card.capability for card in memory.own_cards(setup) if card.capability]
    lacks_bfloat16 = any(capability < BFLOAT16_CAPABILITY for capability in capabilities)
    return "float16" if stored == "float16" or lacks_bfloat16 else "bfloat16"


def precision(setup: Setup, usual_dtype: str) -> str:
    """Names the precision in the same words for vLLM and SGLang, so that they can be ranked."""
    stored_method = (setup.model.config.get("quantization_config") or {}).get("quant_method")
    given_dtype = setup.flags.value("--dtype")
    dtype = given_dtype if given_dtype not in (None, "auto") else usual_dtype
    return str(setup.flags.value("--quantization", "-q") or stored_method or dtype)


def cpu_threads(setup: Setup) -> int | None:
    """Gives a number only where replicas share the CPU."""
    if setup.replicas == 1 or setup.device != "cpu":
        return None
    return max(1, hardware.cores() // setup.replicas)


def by_template(template: str, choices: Iterable[tuple[str, str]]) -> str | None:
    """The first choice whose pattern is in the chat template."""
    return next((choice for pattern, choice in choices if re.search(pattern, template, re.DOTALL)), None)


def opens_thought(template: str) -> bool:
    """Tells whether the template can end a prompt with <think>. Others name that tag only to strip old reasoning."""
    return "<think>" in template.rpartition("add_generation_prompt")[2]
