"""The list of engines. Each has a folder of its name in `engines/`, with `_` in place of `-`."""

from typing import Literal, get_args

EngineName = Literal["llamacpp", "vllm", "sglang", "llama-cpp-python", "mlx", "ollama", "openai"]
ENGINE_NAMES: tuple[EngineName, ...] = get_args(EngineName)
ANY_ENGINE: EngineName = "openai"  # stands for every server that has no entry of its own


def part_module(engine: str, part: str) -> str:
    """Names the module that holds one part of an engine."""
    return f"prefixbench.engines.{engine.replace('-', '_')}.{part}"
