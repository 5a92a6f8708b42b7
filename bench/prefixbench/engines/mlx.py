"""mlx-lm's server."""

import subprocess
from functools import cached_property
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.console import say
from prefixbench.core.errors import RunError
from prefixbench.core.files import cached_folder
from prefixbench.core.messages import Json, user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.requests import Request
from prefixbench.engines.base import Engine, Resolved, flags
from prefixbench.engines.command import Command
from prefixbench.engines.install import conda_prefix, installed_python, package_version, pins, python_env
from prefixbench.models.prompter import Dialect
from prefixbench.wire.client import Client

DEFAULT_ENTRIES = 10
UNLIMITED_ENTRIES = 100_000


class Mlx(Engine):
    name = "mlx"
    may_truncate = False
    dialect = Dialect(part_separator="", reads_reasoning_key=False, rebuilds_tools=False, uses_transformers=True)
    ranked_on_cpu = False
    count_fix = "use a newer mlx-lm"
    settings = ("slots",)

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self.served_name = "default_model"  # it would try to load any other name

    @cached_property
    def python(self) -> Path:
        own = None if self.config.package else installed_python("mlx_lm", "mlx_lm.server")
        return own or python_env("mlx", [self.config.package, *pins("mlx")[1:]] if self.config.package else pins("mlx"))

    @property
    def _precision(self) -> str | None:
        stored = self.model.config.get("dtype") or self.model.config.get("torch_dtype")
        quantization = self.model.config.get("quantization")
        return f"{quantization['bits']}-bit" if quantization else stored if self.device == "metal" else "float32"

    def _weights(self) -> Path:
        """MLX on a CPU is ten times slower with 16-bit weights."""
        stored = self.model.config.get("dtype") or self.model.config.get("torch_dtype")
        if self._precision != "float32" or stored == "float32":
            return self.model.weights()

        def convert(folder: Path) -> None:
            say(f"Converting {self.model.name} to float32")
            options = flags(hf_path=self.model.weights(), mlx_path=folder / "model", dtype="float32")
            result = subprocess.run([self.python, "-m", "mlx_lm", "convert", *options], capture_output=True, text=True)
            if result.returncode:
                raise RunError(f"mlx-lm cannot convert {self.model.name}:\n{result.stderr[-1000:]}")

        return cached_folder(self.model.cache_name("mlx-f32"), convert) / "model"

    @property
    def _entries(self) -> int:
        return 0 if not self.config.caching else UNLIMITED_ENTRIES if self.config.cache_tokens else DEFAULT_ENTRIES

    def arguments(self, port: int) -> list[str]:
        capacity, value_bytes = self.config.cache_tokens, 4 if self._precision == "float32" else 2
        return flags(
            model=self._weights(),
            host=LOOPBACK,
            port=port,
            prompt_cache_size=self._entries,
            prompt_cache_bytes=capacity and capacity * self.model.kv_bytes_per_token(value_bytes),
            decode_concurrency=self.config.slots,
            chat_template=self.template_file and self.template,
        )

    def command(self, port: int, scratch: Path) -> Command:
        env = {}
        if self.device != "metal":  # its Linux wheel brings a BLAS that is twenty times slower
            env["LD_PRELOAD"] = str(conda_prefix("openblas", "libopenblas * pthreads*") / "lib" / "libopenblas.so.0")
        return Command([str(self.python), "-m", "mlx_lm", "server", *self.arguments(port)], env)

    async def ready(self, client: Client) -> bool:
        # /health answers while the model is still loading.
        return await super().ready(client) and not (await client.chat(self.body(Request([user("Hello")])))).error

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        if self.log is None:
            return Resolved(block_tokens=1)
        return Resolved(
            version=package_version(self.python, "mlx-lm"),
            context=self.context,  # the server has no limit of its own, so the check before a run enforces this one
            block_tokens=1,
            cache_tokens=self.config.cache_tokens,
            slots=self.config.slots,
            caching=self.config.caching,
            precision=self._precision,
            details={"cache_entries": self._entries},
        )

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if self.log and request.fixed_length and request.max_tokens > 1:
            ends = self.model.read("generation_config.json").get("eos_token_id") or self.model.config["eos_token_id"]
            body["logit_bias"] = {str(token): -1000 for token in (ends if isinstance(ends, list) else [ends])}
        return body
