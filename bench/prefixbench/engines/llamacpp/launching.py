"""Installs and starts llama-server."""

import platform
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.messages import user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.requests import Request
from prefixbench.core.scrubbing import without_secrets
from prefixbench.engines import memory, requirements
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import conda_prefix
from prefixbench.engines.launching import Launcher, Reset, cpu_threads
from prefixbench.engines.llamacpp import settings
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.speaking import Speaker
from prefixbench.models.defaults import GIB
from prefixbench.wire.client import Client

CONDA_BUILDS = {"cuda": "cuda*", "metal": "*", "cpu": "cpu*"}  # every Apple-silicon build has Metal
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512f": "AVX512"}  # the CPU's name → llama.cpp's
CUDA_12_DRIVER = 525
WORKING_BYTES = int(1.2 * GIB)  # compute buffers and the driver's own, on each device
MAC_SYSTEM_BYTES = 5 * GIB  # left to macOS and other programs
PLACEMENT_FLAGS = ("--device", "-dev", "--split-mode", "-sm", "--tensor-split", "-ts", "--main-gpu", "-mg")
OFFLOAD_FLAGS = """--gpu-layers --n-gpu-layers -ngl --cpu-moe -cmoe --n-cpu-moe -ncmoe --override-tensor -ot
--cache-type-k -ctk --cache-type-v -ctv --no-kv-offload -nkvo --ctx-size -c""".split()


class LlamaCppLauncher(Launcher):
    memory_flags = (*OFFLOAD_FLAGS, *PLACEMENT_FLAGS)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._needs_verbose_flag = False

    @cached_property
    def _own_program(self) -> Path | None:
        found = shutil.which(Path(self.setup.config.package or "llama-server").expanduser())
        if found:
            return Path(found).absolute()
        if self.setup.config.package:
            raise UserError(
                f"{without_secrets(self.setup.config.package)} is not a program: server.package must name one."
            )
        return None

    @cached_property
    def program(self) -> Path:
        spec = f"llama.cpp >=9222 {CONDA_BUILDS[self.setup.device]}"
        return self._own_program or conda_prefix("llamacpp", spec) / "bin" / "llama-server"

    def _answer_to(self, flag: str) -> str:
        try:
            return subprocess.run(
                [self.program, flag], capture_output=True, text=True, errors="replace", timeout=60
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            return ""  # the launch will show what is wrong

    @cached_property
    def _devices(self) -> list[str]:
        return re.findall(r"^\s+([A-Za-z]+\d+): ", self._answer_to("--list-devices"), re.MULTILINE)

    def check_machine(self) -> None:
        is_cuda = self.setup.device == "cuda"
        if not self._own_program:
            if is_cuda:
                other_way = "name a llama-server of your own in server.package"
                requirements.require_driver(CUDA_12_DRIVER, "conda-forge's llama.cpp", other_way)
            return
        usage = self._answer_to("--help")
        if "--ctx-size" in usage and "--cache-ram" not in usage:
            raise UserError(f"{self.program} is too old to have --cache-ram: update it to b9222 or newer.")
        if is_cuda and usage and not self._devices:
            raise UserError(
                f"{self.program} finds no GPU: use a CUDA build, or set CUDA_VISIBLE_DEVICES=-1 to measure the CPU."
            )

    def check(self) -> None:
        settings.slots(self.setup)

    def _room_bytes_on(self, gpus: int) -> int | None:
        free_bytes = memory.free_bytes(self.setup, gpus)
        return None if free_bytes is None else free_bytes - gpus * WORKING_BYTES

    def room_bytes(self) -> int | None:
        return self._room_bytes_on(max(1, len(memory.own_cards(self.setup))))

    @property
    def _cuda_devices(self) -> str | None:
        """Names as few GPUs as hold the model. By itself it would spread over all, also through Vulkan."""
        if self.setup.device != "cuda" or self.setup.flags.has(*PLACEMENT_FLAGS):
            return None
        if self._own_program and "CUDA0" not in self._devices:
            return None
        demand, gpus = memory.demand_of(self.setup), 1
        most_gpus = len(memory.own_cards(self.setup))
        while demand and gpus < most_gpus and demand.total_bytes > (self._room_bytes_on(gpus) or 0):
            gpus += 1
        return ",".join(f"CUDA{number}" for number in range(gpus))

    @cached_property
    def _slots(self) -> int:
        return settings.slots(self.setup)

    @cached_property
    def _host_cache_mib(self) -> int:
        """On a Mac the host cache shares the GPU's memory, so by default it gets only what is left."""
        setup, usual_mib = self.setup, settings.host_cache_mib(self.setup)
        is_given = setup.config.host_cache_mib is not None or setup.flags.has("--cache-ram", "-cram")
        demand = memory.demand_of(setup) if setup.device == "metal" and not is_given else None
        if not demand:
            return usual_mib
        own_bytes = (hardware.memory_bytes() - MAC_SYSTEM_BYTES) // setup.replicas
        left_bytes = own_bytes - demand.total_bytes - WORKING_BYTES
        return max(0, min(usual_mib, left_bytes // 2**20))

    @property
    def _attention_flags(self) -> dict[str, object]:
        if self.setup.device != "cpu":
            return {}
        if not self._lacks_avx:
            return {"flash_attn": "on"}
        # With flash attention or 16-bit values, this build takes as long for 50 new tokens as for 600.
        return {"flash_attn": "off", "cache_type_k": "f32", "cache_type_v": "f32"}

    @property
    def _conda_record(self) -> Path | None:
        return next(self.program.resolve().parents[1].glob("conda-meta/llama.cpp-*.json"), None)

    @property
    def _lacks_avx(self) -> bool:
        """conda-forge builds for the oldest x86 processors."""
        return self._conda_record is not None and platform.machine() == "x86_64"

    def command(self, port: int, scratch: Path) -> Command:
        arguments = flags(
            model=self.setup.model.gguf(self.setup.config.quantization, self.setup.template_file),
            alias=self.setup.replica_name,
            threads=1 if self.setup.model.is_weightless else cpu_threads(self.setup),  # too little work to share
            host=LOOPBACK,
            port=port,
            ctx_size=self.setup.context * self._slots,
            parallel=self._slots,  # when given, each slot has a pool of its own
            cache_ram=self._host_cache_mib,
            no_cache_prompt=not self.setup.config.caching,
            chat_template_file=self.setup.template_file,
            **self._attention_flags,
            gpu_layers="0" if self.setup.device == "cpu" else "all",
            device=self._cuda_devices,
            metrics=True,
            slot_save_path=scratch,  # enables erasing a slot
            no_webui=True,
            offline=True,
            timeout=round(self.setup.config.timeout_s) + 1,
            verbose=self._needs_verbose_flag,
            log_disable=self._needs_verbose_flag,  # a verbose log holds every prompt, and is slow
        )
        return Command([str(self.program), *arguments])

    async def wants_relaunch(self, client: Client, speaker: Speaker) -> bool:
        """Older builds name the slot only under --verbose."""
        resolved = await speaker.inspect(client, {})
        if self._needs_verbose_flag or resolved.slots == 1:
            return False
        reply = await speaker.chat(client, speaker.body(Request([user("Hello")])))
        self._needs_verbose_flag = reply.slot is None
        return self._needs_verbose_flag

    def completed(self, resolved: Resolved, log: Path) -> Resolved:
        setup = self.setup
        pools = 1 if setup.flags.has("--kv-unified", "-kvu") else resolved.slots or 0
        resolved = replace(
            resolved,
            cache_tokens=resolved.context and resolved.context * pools,
            caching=setup.config.caching and not setup.flags.has("--no-cache-prompt"),
            precision=setup.model.path.stem if setup.model.is_gguf else setup.config.quantization,
            details={"host_cache_mib": self._host_cache_mib},
        )
        # conda-forge's build reports itself as b1.
        if self._conda_record:
            resolved.version = f"conda-forge {self._conda_record.stem}"
        if self._needs_verbose_flag:
            resolved.details["log"] = "start-up only: this build names slots only in verbose mode"
        note_instruction_sets(resolved, log, setup.device)
        return resolved

    def resets(self) -> tuple[Reset, ...]:
        # No route clears the host cache.
        return ("restart",) if self._host_cache_mib else ("flush", "restart")


def note_instruction_sets(resolved: Resolved, log: Path, device: hardware.Device) -> None:
    line = re.search(r"CPU : (.* = 1.*)", log.read_text(errors="replace"))
    if not line:
        return
    built = resolved.details["instruction_sets"] = re.findall(r"(\w+) = 1\b", line[1])
    unused = [name for flag, name in INSTRUCTION_SETS.items() if flag in hardware.cpu_flags() and name not in built]
    if unused and device == "cpu":
        resolved.notes.append(
            f"This llama.cpp build does not use the CPU's {' and '.join(unused)}, which slows decoding most. "
            "For true times, put llama-server from an official llama.cpp release on PATH."
        )


LAUNCHER = LlamaCppLauncher
