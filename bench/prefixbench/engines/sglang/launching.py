"""Installs and starts SGLang."""

import math
import platform
import shutil
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.ports import LOOPBACK
from prefixbench.engines import memory, requirements
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import installed_python, pins, python_env
from prefixbench.engines.launching import Launcher, Reset, gpu_dtype, opens_thought, precision
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.sglang import settings
from prefixbench.models.defaults import GIB
from prefixbench.models.shape import Kind

UNUSED_ON_CPU = """cuda-python flash-attn-4 flashinfer-cubin flashinfer-python humming-kernels modelscope
nvidia-cutlass-dsl nvidia-mathdx nvshmem4py-cu13 py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe
sgl-fa3 sgl-flash-mla sglang-kernel tilelang timm tml-renderers torch-memory-saver torchaudio torchcodec""".split()
LEAST_VERSION = "1.0"
LEAST_GLIBC = (2, 34)
FIRST_PYTHON_WITHOUT_WHEEL = (3, 14)
CUDA_CONTEXT_BYTES = int(0.6 * GIB)  # taken before it looks at what is free
# What its own rule keeps for activations and CUDA graphs, roughly, on cards below each size.
USUAL_RESERVES_GIB = ((20, 5.0), (60, 8.5), (math.inf, 14.5))
LEAST_RESERVE_BYTES = 2 * GIB


def tool_parser(template: str) -> str:
    """`auto` finds Qwen's format only in a template that can switch reasoning on."""
    has_other_format = any(mark in template for mark in ("<function=", "<arg_key>", "<tool_calls>"))
    return "qwen" if "<|im_start|>" in template and "<tool_call>" in template and not has_other_format else "auto"


def reasoning_parser(template: str) -> str | None:
    """`auto` takes every reply for reasoning if a ChatML template so much as mentions <think>."""
    never_thinks = "<|im_start|>" in template and "enable_thinking" not in template and not opens_thought(template)
    return None if never_thinks else "auto"


class SglangLauncher(Launcher):
    ready_path = "/ready"  # /health would run a request
    memory_flags = (
        "--mem-fraction-static",
        "--max-total-tokens",
        "--kv-cache-dtype",
        "--cpu-offload-gb",
        "--quantization",
        "--pp-size",
        "--pipeline-parallel-size",
        "--context-length",
    )

    def check_machine(self) -> None:
        setup = self.setup
        if setup.device == "metal":
            raise requirements.not_on_apple_silicon("SGLang")
        data_ranks = setup.flags.whole(1, "--dp-size", "--data-parallel-size", "--dp")
        if data_ranks > 1 and not setup.flags.has("--enable-dp-attention"):  # they would share one rendezvous file
            raise UserError("SGLang's data-parallel ranks cannot be kept on loopback: use server.replicas instead.")
        if self.own_python:
            requirements.require_version(self.own_python, "sglang", LEAST_VERSION, "sglang")
        elif not setup.config.package:
            self._check_pinned_wheel()
        if setup.device == "cuda":
            requirements.require_compiler("SGLang on a GPU", "CXX", "g++", "c++", "clang++")
            if not self.own_python:
                requirements.require_python_headers("SGLang")

    def _check_pinned_wheel(self) -> None:
        if sys.version_info >= FIRST_PYTHON_WITHOUT_WHEEL:
            raise UserError("SGLang has no wheel for this Python: install prefixbench with Python 3.13 or older.")
        library, version = platform.libc_ver()
        if library == "glibc" and requirements.version_numbers(version) < LEAST_GLIBC:
            raise UserError(f"SGLang's wheel needs glibc 2.34, and this is {version}: use vllm or llamacpp.")
        if self.setup.device == "cuda":
            requirements.require_cuda_13(self.setup)

    @property
    def _gpus(self) -> int:
        return self.setup.flags.whole(1, "--tp-size", "--tensor-parallel-size", "--tp", least=1)

    def room_bytes(self) -> int | None:
        free_bytes = memory.free_bytes(self.setup, self._gpus)
        return None if free_bytes is None else free_bytes - self._gpus * (CUDA_CONTEXT_BYTES + LEAST_RESERVE_BYTES)

    @property
    def _memory_share(self) -> float | None:
        """Gives None where SGLang's own rule leaves enough. Its share is one of what is free when it starts."""
        cards = memory.own_cards(self.setup)[: self._gpus] if self.setup.device == "cuda" else []
        demand, room_bytes = memory.demand_of(self.setup), self.room_bytes()
        if not cards or room_bytes is None:
            return None
        sharers = memory.sharers(self.setup)
        free_bytes = sum(card.free_bytes - CUDA_CONTEXT_BYTES for card in cards)
        reserve_gib = next(reserve for below, reserve in USUAL_RESERVES_GIB if cards[0].total_bytes < below * GIB)
        if sharers == 1 and (not demand or demand.total_bytes <= free_bytes - len(cards) * reserve_gib * GIB):
            return None
        # Replicas start one after another, and each earlier one has taken its part.
        earlier_replicas = self.setup.replica // len(hardware.gpu_ids())
        free_bytes -= earlier_replicas * cards[0].free_bytes // sharers
        return max(0.01, math.ceil(room_bytes / free_bytes * 1000) / 1000)

    @property
    def _dtype(self) -> str:
        return "float32" if self.setup.device == "cpu" else gpu_dtype(self.setup)

    @property
    def _kernel_flags(self) -> dict[str, object]:
        if self.setup.device == "cpu":
            return {"attention_backend": "torch_native"}
        if hardware.has_cuda_toolkit():
            return {}
        return {"attention_backend": "triton", "sampling_backend": "pytorch"}  # FlashInfer needs the system's nvcc

    def check(self) -> None:
        model = self.setup.model
        if self.setup.device == "cpu" and model.needs_checkpoints and model.shape.kind is Kind.RECURRENT:
            raise UserError(f"SGLang has no CPU kernels for the recurrent layers of {model.name}: use llamacpp.")

    @cached_property
    def own_python(self) -> Path | None:
        return None if self.setup.config.package else installed_python("sglang", "sglang")

    def arguments(self, port: int) -> list[str]:
        config, on_cpu = self.setup.config, self.setup.device == "cpu"
        return flags(
            model_path=self.setup.model.weights(),
            served_model_name=self.setup.served_name,
            host=LOOPBACK,
            port=port,
            context_length=self.setup.context,
            max_running_requests=config.slots,
            max_total_tokens=settings.capacity_tokens(self.setup),
            mem_fraction_static=self._memory_share,
            disable_radix_cache=not config.caching,
            enable_cache_report=True,
            enable_metrics=True,
            chat_template=self.setup.template_file,
            tool_call_parser=tool_parser(self.setup.template),
            reasoning_parser=reasoning_parser(self.setup.template),
            sampling_defaults="openai",  # not the model's
            device="cpu" if on_cpu else None,
            **self._kernel_flags,
            dtype=self._dtype,
            disable_overlap_schedule=on_cpu,
            sleep_on_idle=on_cpu,  # else the idle scheduler takes a whole core
        )

    def command(self, port: int, scratch: Path) -> Command:
        on_cpu = self.setup.device == "cpu"
        packages = [self.setup.config.package] if self.setup.config.package else pins("sglang")
        python = self.own_python or python_env("sglang", packages, UNUSED_ON_CPU if on_cpu else ())
        env = {
            "SGLANG_HOST_IP": LOOPBACK,
            # Without a file, torch's rendezvous store listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",
        }
        if on_cpu:
            env["SGLANG_USE_CPU_ENGINE"] = "1"
            if self.setup.model.needs_checkpoints:
                env["TORCHDYNAMO_DISABLE"] = "1"  # its window models do not start with torch.compile
            if not any(python.parents[1].glob("lib/*/*-packages/sgl_kernel")):
                # `python -m` imports from the working directory.
                shutil.copyfile(Path(__file__).with_name("sgl_kernel_placeholder.py"), scratch / "sgl_kernel.py")
        return Command([str(python), "-m", "sglang.launch_server", *self.arguments(port)], env)

    def completed(self, resolved: Resolved, log: Path) -> Resolved:
        return replace(resolved, precision=precision(self.setup, self._dtype))

    def resets(self) -> tuple[Reset, ...]:
        return ("flush", "salt", "restart")


LAUNCHER = SglangLauncher
