"""Installs and starts mlx-lm's server."""

import subprocess
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.files import cached_folder
from prefixbench.core.messages import user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.requests import Request
from prefixbench.engines import memory, requirements
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import conda_prefix, installed_python, package_version, pins, python_env
from prefixbench.engines.launching import Launcher
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker
from prefixbench.models.defaults import GIB
from prefixbench.wire.client import Client

DEFAULT_ENTRIES = 10
UNLIMITED_ENTRIES = 100_000
WORKING_BYTES = int(1.5 * GIB)  # activations of a prefill


class MlxLauncher(Launcher):
    memory_flags = ("--prompt-cache-bytes",)

    @cached_property
    def own_python(self) -> Path | None:
        return None if self.setup.config.package else installed_python("mlx_lm", "mlx_lm.server")

    def check_machine(self) -> None:
        if self.own_python:
            requirements.require_version(self.own_python, "mlx-lm", "0.32", "mlx")
        if self.setup.device == "cuda":
            raise UserError(
                "MLX is not launched on an NVIDIA GPU: use another engine, or set CUDA_VISIBLE_DEVICES=-1 to measure "
                "the CPU."
            )

    def room_bytes(self) -> int | None:
        free_bytes = memory.free_bytes(self.setup) or hardware.memory_bytes() // 2 // self.setup.replicas
        return free_bytes - WORKING_BYTES

    @property
    def _cache_bytes(self) -> int | None:
        """Without a limit it would keep ten whole conversations, whatever their size."""
        capacity, value_bytes = self.setup.config.cache_tokens, 4 if self._precision == "float32" else 2
        if capacity:
            return capacity * self.setup.model.kv_bytes_per_token(value_bytes)
        demand, room_bytes = memory.demand_of(self.setup), self.room_bytes()
        if not demand or not room_bytes:
            return None
        return max(room_bytes - demand.weight_bytes, demand.cache_bytes(demand.context) * value_bytes // 2)

    @cached_property
    def python(self) -> Path:
        packages = [self.setup.config.package, *pins("mlx")[1:]] if self.setup.config.package else pins("mlx")
        return self.own_python or python_env("mlx", packages)

    @property
    def _precision(self) -> str | None:
        stored = self.setup.model.config.get("dtype") or self.setup.model.config.get("torch_dtype")
        quantization = self.setup.model.config.get("quantization")
        if quantization:
            return f"{quantization['bits']}-bit"
        return stored if self.setup.device == "metal" else "float32"

    def _weights(self) -> Path:
        """MLX on a CPU is ten times slower with 16-bit weights."""
        stored = self.setup.model.config.get("dtype") or self.setup.model.config.get("torch_dtype")
        if self._precision != "float32" or stored == "float32":
            return self.setup.model.weights()

        def convert(folder: Path) -> None:
            say(f"Converting {self.setup.model.name} to float32")
            options = flags(hf_path=self.setup.model.weights(), mlx_path=folder / "model", dtype="float32")
            result = subprocess.run([self.python, "-m", "mlx_lm", "convert", *options], capture_output=True, text=True)
            if result.returncode:
                raise RunError(f"mlx-lm cannot convert {self.setup.model.name}:\n{result.stderr[-1000:]}")

        return cached_folder(self.setup.model.cache_name("mlx-f32"), convert) / "model"

    @property
    def _entries(self) -> int:
        if not self.setup.config.caching:
            return 0
        return UNLIMITED_ENTRIES if self.setup.config.cache_tokens else DEFAULT_ENTRIES

    def arguments(self, port: int) -> list[str]:
        return flags(
            model=self._weights(),
            host=LOOPBACK,
            port=port,
            prompt_cache_size=self._entries,
            prompt_cache_bytes=self._cache_bytes,
            decode_concurrency=self.setup.config.slots,
            chat_template=self.setup.template_file and self.setup.template,
        )

    def command(self, port: int, scratch: Path) -> Command:
        env = {}
        if self.setup.device != "metal":  # its Linux wheel brings a BLAS that is twenty times slower
            env["LD_PRELOAD"] = str(conda_prefix("openblas", "libopenblas * pthreads*") / "lib" / "libopenblas.so.0")
        return Command([str(self.python), "-m", "mlx_lm", "server", *self.arguments(port)], env)

    async def ready(self, client: Client, speaker: Speaker) -> bool:
        if not await super().ready(client, speaker):
            return False
        # /health answers while the model is still loading.
        reply = await client.chat(speaker.body(Request([user("Hello")])))
        return not reply.error

    def completed(self, resolved: Resolved, log: Path) -> Resolved:
        return replace(
            resolved,
            version=package_version(self.python, "mlx-lm"),
            context=self.setup.context,  # it has no limit of its own, so the check before a run enforces this one
            cache_tokens=self.setup.config.cache_tokens,
            slots=self.setup.config.slots,
            caching=self.setup.config.caching,
            precision=self._precision,
            details={"cache_entries": self._entries, "cache_bytes": self._cache_bytes},
        )


LAUNCHER = MlxLauncher
