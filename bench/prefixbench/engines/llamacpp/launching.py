"""Installs and starts llama-server."""

import platform
import re
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.messages import user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.requests import Request
from prefixbench.core.scrubbing import without_secrets
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import conda_prefix
from prefixbench.engines.launching import Launcher, Reset, cpu_threads
from prefixbench.engines.llamacpp import settings
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.engines.speaking import Speaker
from prefixbench.wire.client import Client

CONDA_BUILDS = {"cuda": "cuda*", "metal": "*", "cpu": "cpu*"}  # every Apple-silicon build has Metal
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512f": "AVX512"}  # the CPU's name → llama.cpp's


class LlamaCppLauncher(Launcher):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._slots, self._host_cache_mib = settings.slots(setup), settings.host_cache_mib(setup)
        self._needs_verbose_flag = False

    @cached_property
    def program(self) -> Path:
        found = shutil.which(Path(self.setup.config.package or "llama-server").expanduser())
        if found:
            return Path(found).absolute()
        if self.setup.config.package:
            raise UserError(
                f"{without_secrets(self.setup.config.package)} is not a program: server.package must name one."
            )
        spec = f"llama.cpp >=9222 {CONDA_BUILDS[self.setup.device]}"
        return conda_prefix("llamacpp", spec) / "bin" / "llama-server"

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
