"""Inference servers, chosen by name."""

from prefixbench.engines.base import Engine
from prefixbench.engines.llama_cpp_python import LlamaCppPython
from prefixbench.engines.llamacpp import LlamaCpp
from prefixbench.engines.mlx import Mlx
from prefixbench.engines.sglang import Sglang
from prefixbench.engines.vllm import Vllm

__all__ = ["ENGINES", "Engine"]

ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (LlamaCpp, Vllm, Sglang, LlamaCppPython, Mlx, Engine)
}
