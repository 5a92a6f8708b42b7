"""Installs and starts SGLang."""

import shutil
from functools import cached_property
from pathlib import Path

from prefixbench.core.errors import UserError
from prefixbench.core.ports import LOOPBACK
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import installed_python, pins, python_env
from prefixbench.engines.launching import Launcher, Reset, gpu_memory_share
from prefixbench.engines.sglang import settings
from prefixbench.models import OUR_TEMPLATE
from prefixbench.models.shape import Kind

UNUSED_ON_CPU = """cuda-python flash-attn-4 flashinfer-cubin flashinfer-python humming-kernels modelscope
nvidia-cutlass-dsl nvidia-mathdx nvshmem4py-cu13 py-spy quack-kernels sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe
sgl-fa3 sgl-flash-mla sglang-kernel tilelang timm tml-renderers torch-memory-saver torchaudio torchcodec""".split()


class SglangLauncher(Launcher):
    ready_path = "/ready"  # /health would run a request

    def check(self) -> None:
        if self.setup.device == "metal":
            raise UserError("SGLang is not launched on Apple silicon: use SERVER=mlx or llamacpp, or attach with URL.")
        model = self.setup.model
        if self.setup.device == "cpu" and model.needs_checkpoints and model.shape.kind is Kind.RECURRENT:
            raise UserError(f"SGLang has no CPU kernels for the recurrent layers of {model.name}: use llamacpp.")

    @cached_property
    def own_python(self) -> Path | None:
        return None if self.setup.config.package else installed_python("sglang", "sglang")

    def arguments(self, port: int) -> list[str]:
        config, on_cpu = self.setup.config, self.setup.device == "cpu"
        ours = self.setup.template_file == OUR_TEMPLATE
        return flags(
            model_path=self.setup.model.weights(),
            served_model_name=self.setup.served_name,
            host=LOOPBACK,
            port=port,
            context_length=self.setup.context,
            max_running_requests=config.slots,
            max_total_tokens=settings.capacity_tokens(self.setup),
            mem_fraction_static=gpu_memory_share(self.setup),
            disable_radix_cache=not config.caching,
            enable_cache_report=True,
            enable_metrics=True,
            chat_template=self.setup.template_file,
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
        on_cpu = self.setup.device == "cpu"
        requirements = [self.setup.config.package] if self.setup.config.package else pins("sglang")
        python = self.own_python or python_env("sglang", requirements, UNUSED_ON_CPU if on_cpu else ())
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

    def resets(self) -> tuple[Reset, ...]:
        return ("flush", "salt", "restart")


LAUNCHER = SglangLauncher
