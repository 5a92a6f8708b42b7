"""Installs and starts llama-cpp-python's server."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core.errors import UserError
from prefixbench.core.ports import LOOPBACK
from prefixbench.engines.command import Command
from prefixbench.engines.install import installed_python, package_version, pins, python_env
from prefixbench.engines.launching import Launcher, Reset
from prefixbench.engines.llama_cpp_python import settings
from prefixbench.engines.llamacpp.launching import note_instruction_sets
from prefixbench.engines.resolved import Resolved

GPU_BUILD = {"cuda": "-DGGML_CUDA=on", "metal": "-DGGML_METAL=on"}


class LlamaCppPythonLauncher(Launcher):
    ready_path = "/v1/models"

    def check(self) -> None:
        if self.setup.model.is_gguf and self.setup.config.chat_template:
            raise UserError("llama-cpp-python uses the template in the GGUF file: remove server.chat_template.")

    @cached_property
    def python(self) -> Path:
        own = None if self.setup.config.package else installed_python("llama_cpp")
        requirements = [self.setup.config.package] if self.setup.config.package else pins(self.setup.facts.name)
        return own or python_env(self.setup.facts.name, requirements, cmake_args=GPU_BUILD.get(self.setup.device))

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
