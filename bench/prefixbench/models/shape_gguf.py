"""Reads a model's shape from GGUF metadata, as llama.cpp understands it."""

from typing import Any

from prefixbench.core.messages import Json
from prefixbench.models.shape import ModelShape

# llama.cpp knows these patterns by the architecture's name. It ignores the window of a model that has no pattern.
FULL_LAYER_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4}
STATE_VALUE_BYTES = 4


def shape_of_gguf(metadata: Json, parameters: int | None = None, weight_bytes: int | None = None) -> ModelShape:
    """A missing or senseless value raises one of `SHAPE_ERRORS`."""
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    layers = own["block_count"] - own.get("nextn_predict_layers", 0) - int(own.get("attention.shared_kv_layers", 0))
    if not 0 < layers <= 10_000:
        raise ValueError(f"{layers} layers")
    full, window, recurrent = [], [], 0
    for layer in range(layers):
        is_recurrent = _is_recurrent(own, layer)
        recurrent += is_recurrent
        if _kv_heads(own, layer) and (not is_recurrent or architecture == "falcon-h1"):
            if _has_window(own, layer):
                window.append(_values_per_token(own, layer, "_swa"))
            else:
                full.append(_values_per_token(own, layer, ""))
    if not (full or window or recurrent):
        raise ValueError("no layers with a cache")
    return ModelShape(
        full_layers=len(full),
        full_values_per_token=sum(full) // max(1, len(full)),
        window_layers=len(window),
        window_values_per_token=sum(window) // max(1, len(window)),
        window_tokens=int(own["attention.sliding_window"]) if window else 0,
        recurrent_layers=recurrent,
        layer_state_bytes=STATE_VALUE_BYTES * _state_values(own) if recurrent else 0,
        context_tokens=int(own.get("context_length", 0)) or None,
        parameters=parameters,
        weight_bytes=weight_bytes,
    )


def _of_layer(value: Any, layer: int) -> int:
    return int(value[layer] if isinstance(value, list) else value)


def _kv_heads(own: Json, layer: int) -> int:
    return _of_layer(own.get("attention.head_count_kv", own.get("attention.head_count", 0)), layer)


def _is_recurrent(own: Json, layer: int) -> bool:
    architecture = own["general.architecture"]
    if not any(key in own for key in ("ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size")):
        return False
    if architecture.startswith("qwen"):
        return bool((layer + 1) % own.get("full_attention_interval", 4))
    if architecture.startswith("nemotron_h") and _of_layer(own["feed_forward_length"], layer):
        return False
    return architecture == "falcon-h1" or not _kv_heads(own, layer)


def _has_window(own: Json, layer: int) -> bool:
    pattern = own.get("attention.sliding_window_pattern", FULL_LAYER_EVERY.get(own["general.architecture"]))
    if not pattern or not own.get("attention.sliding_window"):
        return False
    return bool(pattern[layer] if isinstance(pattern, list) else (layer + 1) % pattern)


def _values_per_token(own: Json, layer: int, suffix: str) -> int:
    if "attention.key_length_mla" in own:
        return int(own["attention.kv_lora_rank"] + own["rope.dimension_count"])
    usual = own["embedding_length"] // _of_layer(own["attention.head_count"], layer)
    names = ("attention.key_length", "attention.value_length")
    return _kv_heads(own, layer) * int(sum(own.get(name + suffix, own.get(name, usual)) for name in names))


def _state_values(own: Json) -> int:
    width = own["embedding_length"]
    if "shortconv.l_cache" in own:
        return int((own["shortconv.l_cache"] - 1) * width)
    if "wkv.head_size" in own:
        return int((own["wkv.head_size"] + 2) * width)
    inner, size = own.get("ssm.inner_size", width), own.get("ssm.state_size", 0)
    convolved = inner + 2 * own.get("ssm.group_count", 0) * size
    return int(inner * size + (own["ssm.conv_kernel"] - 1) * convolved)
