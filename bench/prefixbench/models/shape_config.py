"""Reads a model's shape from its config.json."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from prefixbench.core.messages import Json
from prefixbench.models.shape import ModelShape


class Layer(Enum):
    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()
    DENSE = auto()  # Nemotron-H has layers that only feed forward
    EXPERTS = auto()


LAYER_NAMES = {
    Layer.WINDOW: ("sliding_attention", "chunked_attention"),
    Layer.RECURRENT: ("linear_attention", "mamba", "conv", "recurrent", "M"),
    Layer.DENSE: ("mlp", "-"),
    Layer.EXPERTS: ("moe", "E"),
}
_BY_NAME = {name: layer for layer, names in LAYER_NAMES.items() for name in names}
FULL_LAYER_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt_oss": 2, "cohere2": 4}
# Gemma 3's published files leave out every value that equals its default.
GEMMA3_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262_208,
    "sliding_window": 4096,
    "max_position_embeddings": 131_072,
}


def shape_of_config(config: Json) -> ModelShape:
    """`config` has its `text_config` merged in. A missing or senseless value raises one of `SHAPE_ERRORS`."""
    config = _with_defaults(config)
    layers = _layers(config)
    # Gemma's last layers may read the cache of earlier ones.
    counts = Counter(layers[: len(layers) - (config.get("num_kv_shared_layers") or 0)])
    if config.get("model_type") == "falcon_h1":  # each layer has both parts
        counts[Layer.FULL] = counts[Layer.RECURRENT]
    if not counts[Layer.FULL] + counts[Layer.WINDOW] + counts[Layer.RECURRENT]:
        raise ValueError("no layers")
    parameters = _parameters(config, layers)
    window_tokens = config.get("sliding_window") or config.get("attention_chunk_size") or 0
    recurrent = _recurrent_layer(config) if counts[Layer.RECURRENT] else _Recurrent(0, 0, 0)
    return ModelShape(
        full_layers=counts[Layer.FULL],
        full_values_per_token=_values_per_token(config, Layer.FULL) if counts[Layer.FULL] else 0,
        window_layers=counts[Layer.WINDOW],
        window_values_per_token=_values_per_token(config, Layer.WINDOW) if counts[Layer.WINDOW] else 0,
        window_tokens=int(window_tokens) if counts[Layer.WINDOW] else 0,
        recurrent_layers=counts[Layer.RECURRENT],
        layer_state_bytes=4 * recurrent.matrix_values + 2 * recurrent.convolution_values,
        layer_16_bit_state_bytes=2 * recurrent.convolution_values,
        asks_for_32_bit_state=_state_dtype(config) == "float32",
        context_tokens=config.get("max_position_embeddings"),
        parameters=parameters,
        weight_bytes=parameters and _weight_bytes(config, parameters),
    )


def _state_dtype(config: Json) -> str | None:
    """32 bits are vLLM's default for Nemotron-H, and what every config of Qwen3.5 asks for."""
    usual = "float32" if config.get("model_type", "").startswith(("nemotron_h", "qwen3_5")) else None
    return config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype") or usual


def has_window_or_state(config: Json) -> bool:
    """Tells whether any layer is a window or recurrent one. It needs none of the layers' sizes."""
    return any(layer in (Layer.WINDOW, Layer.RECURRENT) for layer in _layers(_with_defaults(config)))


def _with_defaults(config: Json) -> Json:
    return GEMMA3_DEFAULTS | config if config.get("model_type") == "gemma3_text" else config


def _layers(config: Json) -> list[Layer]:
    names = config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern")
    if names:
        return [_BY_NAME.get(name, Layer.FULL) for name in names]
    numbers = range(min(config.get("num_hidden_layers") or config.get("n_layer") or 0, 10_000))
    if (full := config.get("full_attn_idxs")) is not None:
        return [Layer.FULL if number in full else Layer.RECURRENT for number in numbers]
    if any(key.startswith(("mamba_", "ssm_", "linear_conv", "conv_kernel")) for key in config):
        every = config.get("full_attention_interval", 4) if "linear_conv_kernel_dim" in config else None
        every = every or config.get("attn_layer_period")
        full = config.get("attn_layer_indices") or (numbers[every - 1 :: every] if every else ())
        return [Layer.FULL if number in full else Layer.RECURRENT for number in numbers]
    window = config.get("sliding_window")
    if not window or not config.get("use_sliding_window", True) or window >= config.get("max_position_embeddings", 1e9):
        return [Layer.FULL for _ in numbers]
    every = config.get("sliding_window_pattern") or FULL_LAYER_EVERY.get(config.get("model_type", ""))
    full = numbers[every - 1 :: every] if every else range(config.get("max_window_layers", 0))
    return [Layer.FULL if number in full else Layer.WINDOW for number in numbers]


def _heads(config: Json, layer: Layer) -> tuple[int, int, int]:
    """Gives the query heads, the key and value heads, and the size of a head."""
    heads = config.get("num_attention_heads") or config["n_head"]
    kv_heads = config.get("num_key_value_heads") or heads
    size = config.get("head_dim") or config.get("attention_head_dim")
    size = size or (config.get("hidden_size") or config["n_embd"]) // heads
    if layer is Layer.FULL:  # Gemma 4's full layers have heads of their own
        return heads, config.get("num_global_key_value_heads") or kv_heads, config.get("global_head_dim") or size
    return heads, kv_heads, size


def _values_per_token(config: Json, layer: Layer) -> int:
    if config.get("kv_lora_rank"):
        return int(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    _, kv_heads, size = _heads(config, layer)
    return int(2 * kv_heads * size)


class _Recurrent(NamedTuple):
    """A layer's state is a matrix of 32-bit values, and the 16-bit inputs that its convolution still needs."""

    matrix_values: int
    convolution_values: int
    parameters: int


def _recurrent_layer(config: Json) -> _Recurrent:
    width = config["hidden_size"]
    if "conv_L_cache" in config:  # LFM2's short convolution
        return _Recurrent(0, int((config["conv_L_cache"] - 1) * width), 4 * width * width)
    if "linear_conv_kernel_dim" in config:  # a gated delta net
        inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        size, groups = config["linear_key_head_dim"], config["linear_num_key_heads"]
        kernel = config["linear_conv_kernel_dim"]
    else:  # Mamba
        inner = config.get("mamba_num_heads", 0) * config.get("mamba_head_dim", 0) or config.get("mamba_d_ssm")
        inner = inner or width * (config.get("mamba_expand") or config["expand"])
        size = config.get("ssm_state_size") or config.get("mamba_d_state") or config["state_size"]
        groups = config.get("n_groups") or config.get("mamba_n_groups") or 0
        kernel = config.get("conv_kernel") or config["mamba_d_conv"]
    convolved = inner + 2 * groups * size
    return _Recurrent(int(inner * size), int((kernel - 1) * convolved), width * (convolved + 2 * inner))


def _parameters(config: Json, layers: list[Layer]) -> int | None:
    """Counts the large matrices alone."""
    if not all(config.get(key) for key in ("hidden_size", "vocab_size")):
        return None
    width, family = config["hidden_size"], config.get("model_type", "")
    is_tied = config.get("tie_word_embeddings", config.get("tie_embedding", family.startswith(("gemma", "lfm2"))))
    total = config["vocab_size"] * width * (1 if is_tied else 2)
    per_layer_width = config.get("hidden_size_per_layer_input") or 0  # Gemma's small models embed for each layer
    total += config.get("vocab_size_per_layer_input", 0) * per_layer_width * len(layers)
    dense_layers = config.get("first_k_dense_replace") or config.get("num_dense_layers") or 0
    for number, layer in enumerate(layers):
        if layer is Layer.RECURRENT:
            total += _recurrent_layer(config).parameters
        elif layer in (Layer.FULL, Layer.WINDOW):
            total += _attention_parameters(config, layer)
        if family != "nemotron_h":
            total += 3 * width * _feed_forward_width(config, with_experts=number >= dense_layers)
        elif layer in (Layer.DENSE, Layer.EXPERTS):  # these have no gate
            total += 2 * width * _feed_forward_width(config, with_experts=layer is Layer.EXPERTS)
    return int(total)


def _attention_parameters(config: Json, layer: Layer) -> int:
    width, (heads, kv_heads, size) = config["hidden_size"], _heads(config, layer)
    if not config.get("kv_lora_rank"):
        gates = heads if "linear_conv_kernel_dim" in config else 0
        return int(width * size * (2 * heads + 2 * kv_heads + gates))
    plain, rank = config["qk_nope_head_dim"], config.get("q_lora_rank")
    queries, values = heads * (plain + config["qk_rope_head_dim"]), heads * config["v_head_dim"]
    query_parameters = rank * (width + queries) if rank else width * queries
    return int(query_parameters + config["kv_lora_rank"] * (width + heads * plain + values) + values * width)


def _feed_forward_width(config: Json, with_experts: bool) -> int:
    dense = config.get("intermediate_size") or config.get("block_ff_dim") or 0
    if config.get("block_auto_adjust_ff_dim"):
        dense = dense * 2 // 3
    experts = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts")
    if not experts or not with_experts:
        return int(dense)
    each = config.get("moe_intermediate_size") or dense
    shared = config.get("shared_expert_intermediate_size") or config.get("shared_intermediate_size")
    shared = shared or config.get("moe_shared_expert_intermediate_size") or each * (config.get("n_shared_experts") or 0)
    return int(experts * each + shared)


def _weight_bytes(config: Json, parameters: int) -> int:
    bits = 32 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 16
    quantization = config.get("quantization_config") or config.get("quantization") or {}
    groups = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    named = {"fp8": 8, "mxfp4": 4}.get(quantization.get("quant_method", ""))
    few_bits = quantization.get("bits") or named or next((group.get("num_bits") for group in groups), None)
    if not few_bits:
        return parameters * bits // 8
    # Embeddings stay whole, and the scales add about a sixteenth.
    whole = min(parameters, 2 * config["vocab_size"] * config["hidden_size"])
    return int(whole * 2 + (parameters - whole) * few_bits / 8 * 17 / 16)
