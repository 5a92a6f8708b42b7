"""Installs and starts llama-cpp-python's server."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.ports import LOOPBACK
from prefixbench.engines import memory, requirements
from prefixbench.engines.command import Command
from prefixbench.engines.install import installed_python, package_version, pins, python_env
from prefixbench.engines.launching import Launcher, Reset
from prefixbench.engines.llama_cpp_python import settings
from prefixbench.engines.llamacpp.launching import WORKING_BYTES, note_instruction_sets
from prefixbench.engines.resolved import Resolved

GPU_BUILD = {"cuda": "-DGGML_CUDA=on", "metal": "-DGGML_METAL=on"}


class LlamaCppPythonLauncher(Launcher):
    ready_path = "/v1/models"
    memory_flags = ("--n_gpu_layers", "--n_ctx", "--type_k", "--type_v", "--offload_kqv")

    @cached_property
    def own_python(self) -> Path | None:
        return None if self.setup.config.package else installed_python("llama_cpp")

    def check_machine(self) -> None:
        name = self.setup.facts.name
        if self.own_python:
            requirements.require_version(self.own_python, name, "0.3", name)
        elif not self.setup.config.package:
            requirements.require_compiler("Building llama-cpp-python", "CXX", "g++", "c++", "clang++")
            if self.setup.device == "cuda" and not hardware.has_cuda_toolkit():
                raise UserError(
                    "Building llama-cpp-python for a GPU needs nvcc: install the CUDA toolkit, or use llamacpp."
                )

    def room_bytes(self) -> int | None:
        gpus = max(1, len(memory.own_cards(self.setup)))  # it spreads over all that it sees
        free_bytes = memory.free_bytes(self.setup, gpus)
        return None if free_bytes is None else free_bytes - gpus * WORKING_BYTES

    def check_memory(self) -> None:
        # Its saved states, which server.cache_tokens sizes, are not on a GPU.
        if self.setup.device != "cuda" or not self.setup.config.cache_tokens:
            super().check_memory()

    def check(self) -> None:
        if self.setup.config.chat_template and self.setup.model.is_gguf:
            raise UserError("llama-cpp-python uses the template in the GGUF file: remove server.chat_template.")

    @cached_property
    def python(self) -> Path:
        packages = [self.setup.config.package] if self.setup.config.package else pins(self.setup.facts.name)
        return self.own_python or python_env(
            self.setup.facts.name, packages, cmake_args=GPU_BUILD.get(self.setup.device)
        )

    @property
    def _saved_tokens(self) -> int:
        return settings.saved_tokens(self.setup)

    def arguments(self, port: int) -> list[str]:
        options = {
            "model": self.setup.model.gguf(self.setup.config.quantization, self.setup.template_file),
            "model_alias": self.setup.served_name,
            "host": LOOPBACK,
            "port": port,
            "n_ctx": self.setup.context,
            "n_gpu_layers": 0 if self.setup.device == "cpu" else -1,
            "flash_attn": "true",
            "logits_all": "false",  # else it allocates context × vocabulary floats
            "interrupt_requests": "false",  # else a waiting request ends the running one with a clean [DONE]
        }
        if self._saved_tokens:
            size = self._saved_tokens * self.setup.model.kv_bytes_per_token(2)
            options |= {"cache": "true", "cache_type": "ram", "cache_size": size}
        return [word for name, value in options.items() for word in (f"--{name}", str(value))]

    def command(self, port: int, scratch: Path) -> Command:
        return Command([str(self.python), "-m", "llama_cpp.server", *self.arguments(port)])

    def completed(self, resolved: Resolved, log: Path) -> Resolved:
        trained = re.search(r"n_ctx_train += (\d+)", log.read_text(errors="replace"))
        resolved = replace(
            resolved,
            version=package_version(self.python, self.setup.facts.name),
            context=min(self.setup.context, int(trained[1])) if trained else self.setup.context,
            cache_tokens=self.setup.context + self._saved_tokens,
            caching=self.setup.config.caching,
            precision=self.setup.model.path.stem if self.setup.model.is_gguf else self.setup.config.quantization,
        )
        note_instruction_sets(resolved, log, self.setup.device)
        return resolved

    def resets(self) -> tuple[Reset, ...]:
        return ("restart",) if self._saved_tokens or self.setup.flags.value("--cache") else ("flush", "restart")


LAUNCHER = LlamaCppPythonLauncher
