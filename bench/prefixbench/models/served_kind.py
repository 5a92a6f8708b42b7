"""Tells a model's kind from the answers of a server that someone else started. llama.cpp's answers say nothing."""

from collections.abc import Mapping

from prefixbench.core.messages import Json
from prefixbench.models.shape import SHAPE_ERRORS, Kind
from prefixbench.models.shape_gguf import shape_of_gguf


def kind_on_vllm(labels: Mapping[str, str]) -> Kind | None:
    """Reads the labels of the metric `vllm:cache_config_info`. They never prove that a model is plain."""
    if labels.get("mamba_block_size", "").isdigit():
        return Kind.RECURRENT
    if labels.get("sliding_window", "").isdigit():
        return Kind.WINDOW
    # A mix of full and window layers sets no label, but holds fewer tokens than its blocks would suggest.
    sizes = [labels.get(name, "") for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")]
    if all(size.isdigit() for size in sizes):
        tokens, blocks, block_tokens = map(int, sizes)
        if tokens < 0.85 * blocks * block_tokens:
            return Kind.WINDOW
    return None


def kind_on_sglang(info: Json) -> Kind | None:
    """Reads the answer of `/server_info`. A window model that is given no window pool caches like a plain one."""
    if info.get("uses_mamba_radix_cache"):
        return Kind.RECURRENT
    memory = (info.get("internal_states") or [{}])[0].get("memory_usage") or {}
    if memory.get("token_capacity_swa"):
        return Kind.WINDOW
    says_all = "token_capacity_swa" in memory and "uses_mamba_radix_cache" in info
    return Kind.PLAIN if says_all and not info.get("disable_radix_cache") else None


def kind_on_ollama(shown: Json) -> Kind | None:
    """Reads the answer of `/api/show`, which holds the GGUF file's metadata."""
    try:
        return shape_of_gguf(shown["model_info"]).kind
    except SHAPE_ERRORS:
        return None
