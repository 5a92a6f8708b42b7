"""SGLang."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from prefixbench.caches import Radix
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.requests import Request
from prefixbench.engines.base import UNLIMITED_TOKENS, Engine, Reset, Resolved, flags
from prefixbench.engines.command import Command
from prefixbench.engines.install import installed_python, pins, python_env
from prefixbench.engines.metrics import Sample
from prefixbench.engines.vllm import prompt_fields
from prefixbench.models import OUR_TEMPLATE
from prefixbench.models.prompter import Dialect
from prefixbench.wire.client import Client

UNUSED_ON_CPU = """cuda-python flash-attn-4 flashinfer-cubin flashinfer-python humming-kernels modelscope
nvidia-cutlass-dsl nvidia-mathdx nvshmem4py-cu13 py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe
sgl-fa3 sgl-flash-mla sglang-kernel tilelang timm tml-renderers torch-memory-saver torchaudio torchcodec""".split()
CPU_CACHE_BYTES = 2 * 2**30
CPU_CACHE_TOKENS = 2**20


class Sglang(Engine):
    name = "sglang"
    owner = "sglang"
    fixes_length = True
    takes_token_ids = True
    counter_delay_s = 0.05
    may_truncate = False
    dialect = Dialect(
        part_separator=" ",
        reads_reasoning_key=False,
        rebuilds_tools=False,
        obeys_tool_choice=True,
        uses_transformers=True,
    )
    ranked_on_cpu = False
    output_margin_tokens = 6
    count_fix = "start it with --enable-cache-report"
    ready_path = "/ready"  # /health would run a request
    settings = ("slots",)
    counters: ClassVar = {
        "prompt_tokens": "sglang:prompt_tokens_total",
        "cached_tokens": "sglang:cached_tokens_total",
        "output_tokens": "sglang:generation_tokens_total",
        "requests": "sglang:num_requests_total",
        "preemptions": "sglang:num_retracted_requests_total",
        "evicted_tokens": "sglang:evicted_tokens_total",
        "queue_s": "sglang:queue_time_seconds_sum",
    }
    gauges: ClassVar = {"running": "sglang:num_running_reqs", "waiting": "sglang:num_queue_reqs"}

    def check_launch(self) -> None:
        if self.device == "metal":
            raise UserError("SGLang is not launched on Apple silicon: use SERVER=mlx or llamacpp, or attach with URL.")

    @cached_property
    def own_python(self) -> Path | None:
        return None if self.config.package else installed_python("sglang", "sglang")

    @property
    def _capacity_tokens(self) -> int | None:
        if self.config.cache_tokens or self.device != "cpu":
            return self.config.cache_tokens
        # On a CPU it would take most of the machine's memory.
        return max(self.context, min(CPU_CACHE_TOKENS, CPU_CACHE_BYTES // self.model.kv_bytes_per_token(4)))

    def cache_model(self) -> tuple[Radix, Resolved]:
        page_tokens, capacity = int(self.user_number("--page-size") or 1), self._capacity_tokens
        return Radix(page_tokens, capacity or UNLIMITED_TOKENS), Resolved(
            block_tokens=page_tokens, cache_tokens=capacity
        )

    def arguments(self, port: int) -> list[str]:
        config, on_cpu = self.config, self.device == "cpu"
        ours = self.template_file == OUR_TEMPLATE
        return flags(
            model_path=self.model.weights(),
            served_model_name=self.served_name,
            host=LOOPBACK,
            port=port,
            context_length=self.context,
            max_running_requests=config.slots,
            max_total_tokens=self._capacity_tokens,
            mem_fraction_static=self.gpu_memory_share,
            disable_radix_cache=not config.caching,
            enable_cache_report=True,
            enable_metrics=True,
            chat_template=self.template_file,
            tool_call_parser="qwen" if ours else "auto",
            reasoning_parser=None if ours else "auto",
            sampling_defaults="openai",  # not the model's
            device="cpu" if on_cpu else None,
            attention_backend="torch_native" if on_cpu else None,
            dtype="float32" if on_cpu else None,
            disable_overlap_schedule=on_cpu,
            sleep_on_idle=on_cpu,  # else the idle scheduler takes a whole core
        )

    def command(self, port: int, scratch: Path) -> Command:
        on_cpu = self.device == "cpu"
        requirements = [self.config.package] if self.config.package else pins("sglang")
        python = self.own_python or python_env("sglang", requirements, UNUSED_ON_CPU if on_cpu else ())
        env = {
            "SGLANG_HOST_IP": LOOPBACK,
            # Without a file, torch's rendezvous store listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
        }
        if on_cpu:
            env["SGLANG_USE_CPU_ENGINE"] = "1"
            if not any(python.parents[1].glob("lib/*/*-packages/sgl_kernel")):
                # `python -m` imports from the working directory.
                shutil.copyfile(Path(__file__).with_name("sgl_kernel_placeholder.py"), scratch / "sgl_kernel.py")
        return Command([str(python), "-m", "sglang.launch_server", *self.arguments(port)], env)

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        info = await client.json("/server_info")
        limits = (listing.get("max_model_len"), info.get("max_total_num_tokens"))  # a small pool caps requests too
        return Resolved(
            version=info.get("version"),
            context=min(filter(None, limits), default=None),
            block_tokens=info.get("page_size"),
            cache_tokens=info.get("max_total_num_tokens"),
            slots=info.get("max_running_requests"),
            caching=not info["disable_radix_cache"] if "disable_radix_cache" in info else None,
            precision=info.get("quantization") or info.get("dtype"),
        )

    def resets(self) -> tuple[Reset, ...]:
        return ("flush", "salt", "restart")

    async def flush(self, client: Client) -> bool:
        return await client.call("/flush_cache?timeout=10", {}) is not None

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if request.max_tokens > 1:
            body["logprobs"] = True  # a chunk for each token, even when the tool parser holds it back
        return body

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        return (await client.json("/tokenize", prompt_fields(body))).get("tokens")

    def read_counters(self, samples: list[Sample]) -> dict[str, float | None]:
        # A series appears when it first moves.
        values = super().read_counters(samples)
        return {name: value or 0.0 for name, value in values.items()} if samples else values
