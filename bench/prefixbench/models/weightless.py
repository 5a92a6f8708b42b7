"""Generates models with a long context and almost no weights. Cache rules do not depend on weights.

One dimension dominates every state and selects one plain word, because random bytes would not be valid UTF-8.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefixbench.core.files import cached_folder
from prefixbench.core.messages import Json

Tensors = dict[str, NDArray[np.float64]]
VOCABULARY = 49_152
PLAIN = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}
WINDOW = {key: value for key, value in PLAIN.items() if key != "hidden_act"} | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 512,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 10_000,
    "tie_word_embeddings": True,
}
# Qwen3-Next has the layers of Qwen3.5, and vLLM serves it without its image libraries.
RECURRENT = PLAIN | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "torch_dtype": "bfloat16",  # vLLM's CPU kernels for recurrent layers take no other type
}
CONFIGS: dict[str, Json] = {"weightless": PLAIN, "weightless-window": WINDOW, "weightless-recurrent": RECURRENT}


class Maker:
    """Makes the seeded tensors of one model."""

    def __init__(self, config: Json, tokenizer_folder: Path) -> None:
        self.width: int = config["hidden_size"]
        self._word: int = json.loads((tokenizer_folder / "tokenizer.json").read_bytes())["model"]["vocab"]["Ġword"]
        self._random = np.random.default_rng(0)

    def noise(self, *shape: int) -> NDArray[np.float64]:
        """Gives small random values, by default as a square matrix of the model's width."""
        return self._random.normal(0, 0.02, shape or (self.width, self.width))

    def embeddings(self) -> NDArray[np.float64]:
        """Gives embeddings that select the word when they serve as the output layer too."""
        embeddings = self.noise(VOCABULARY, self.width)
        embeddings[:, 0] = 1
        embeddings[self._word, 0] = 5
        return embeddings

    def head(self) -> NDArray[np.float64]:
        head = np.zeros((VOCABULARY, self.width))
        head[self._word, 0] = 5
        return head


def weightless_folder(name: str, tokenizer_folder: Path) -> Path:
    return cached_folder(f"models/{name}-1", lambda folder: _write(folder, CONFIGS[name], tokenizer_folder))


def delta_net_widths(config: Json) -> tuple[int, int]:
    """Gives the width of a recurrent layer's values, and that of its queries, keys and values together."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return values, 2 * keys + values


def _write(folder: Path, config: Json, tokenizer_folder: Path) -> None:
    from safetensors.numpy import save_file

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    make_tensors = {"llama": _llama, "gemma3_text": _gemma, "qwen3_next": _qwen}[config["model_type"]]
    weights = {name: tensor.astype(np.float32) for name, tensor in make_tensors(Maker(config, folder)).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _attention(make: Maker, layer: str) -> Tensors:
    return {f"{layer}.self_attn.{part}_proj.weight": make.noise() for part in "qkvo"}


def _feed_forward(make: Maker, name: str) -> Tensors:
    return {f"{name}.{part}_proj.weight": make.noise() for part in ("gate", "up", "down")}


def _llama(make: Maker) -> Tensors:
    layer = "model.layers.0"
    tensors = {"model.embed_tokens.weight": make.embeddings(), "lm_head.weight": make.head()}
    for norm in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        tensors[f"{norm}.weight"] = np.ones(make.width)
    return tensors | _attention(make, layer) | _feed_forward(make, f"{layer}.mlp")


def _gemma(make: Maker) -> Tensors:
    # Gemma's and Qwen's norms scale by one plus their weight.
    tensors = {"model.embed_tokens.weight": make.embeddings(), "model.norm.weight": np.zeros(make.width)}
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= _attention(make, layer) | _feed_forward(make, f"{layer}.mlp")
        for norm in ("input_layernorm", "pre_feedforward_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            tensors[f"{layer}.{norm}.weight"] = np.zeros(make.width)
        for norm in ("post_attention_layernorm", "post_feedforward_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = np.full(make.width, -0.99)  # keeps the layer's output small
    return tensors


def _qwen(make: Maker) -> Tensors:
    config: Json = RECURRENT
    width, heads = make.width, config["linear_num_value_heads"]
    values, mixed = delta_net_widths(config)
    recurrent, full = "model.layers.0", "model.layers.1"
    tensors = _attention(make, full) | {
        "model.embed_tokens.weight": make.embeddings(),
        "model.norm.weight": np.zeros(width),
        "lm_head.weight": make.head(),
        f"{recurrent}.linear_attn.in_proj_qkvz.weight": make.noise(mixed + values, width),
        f"{recurrent}.linear_attn.in_proj_ba.weight": make.noise(2 * heads, width),
        f"{recurrent}.linear_attn.conv1d.weight": make.noise(mixed, 1, config["linear_conv_kernel_dim"]),
        f"{recurrent}.linear_attn.dt_bias": np.ones(heads),
        f"{recurrent}.linear_attn.A_log": np.zeros(heads),
        f"{recurrent}.linear_attn.norm.weight": np.ones(config["linear_value_head_dim"]),
        f"{recurrent}.linear_attn.out_proj.weight": make.noise(width, values),
        f"{full}.self_attn.q_proj.weight": make.noise(2 * width, width),  # the queries and their gates
        f"{full}.self_attn.q_norm.weight": np.zeros(width),
        f"{full}.self_attn.k_norm.weight": np.zeros(width),
    }
    for layer in (recurrent, full):
        tensors[f"{layer}.input_layernorm.weight"] = np.zeros(width)
        tensors[f"{layer}.post_attention_layernorm.weight"] = np.zeros(width)
        tensors[f"{layer}.mlp.gate.weight"] = make.noise(config["num_experts"], width)
        tensors[f"{layer}.mlp.shared_expert_gate.weight"] = make.noise(1, width)
        tensors |= _feed_forward(make, f"{layer}.mlp.shared_expert")
        for expert in range(config["num_experts"]):
            tensors |= _feed_forward(make, f"{layer}.mlp.experts.{expert}")
    return tensors
