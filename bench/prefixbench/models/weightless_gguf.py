"""Writes the generated window and recurrent models in llama.cpp's own layout."""

import gguf
import numpy as np

from prefixbench.core.messages import Json
from prefixbench.models import Model
from prefixbench.models.weightless import Maker, Tensors, delta_net_widths

ARCHITECTURES = {"gemma3_text": "gemma3", "qwen3_next": "qwen35"}


def add_layers(writer: gguf.GGUFWriter, model: Model) -> Tensors:
    """Adds the metadata that is particular to the architecture, and gives the tensors."""
    make = Maker(model.config, model.path)
    tensors = {"token_embd.weight": make.embeddings(), "output_norm.weight": np.ones(make.width)}
    for layer in ("blk.0", "blk.1"):
        tensors[f"{layer}.attn_norm.weight"] = np.ones(make.width)
        tensors |= {f"{layer}.ffn_{part}.weight": make.noise() for part in ("gate", "up", "down")}
    add_own_parts = _gemma if writer.arch == "gemma3" else _qwen
    return tensors | add_own_parts(writer, model.config, make)


def _attention(make: Maker, layer: str) -> Tensors:
    tensors = {f"{layer}.attn_{part}.weight": make.noise() for part in ("q", "k", "v", "output")}
    return tensors | {f"{layer}.attn_{part}_norm.weight": np.ones(make.width) for part in "qk"}


def _gemma(writer: gguf.GGUFWriter, config: Json, make: Maker) -> Tensors:
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(config["sliding_window_pattern"])
    tensors: Tensors = {}
    for layer in ("blk.0", "blk.1"):
        tensors |= _attention(make, layer)
        tensors[f"{layer}.ffn_norm.weight"] = np.ones(make.width)
        for norm in ("post_attention_norm", "post_ffw_norm"):
            tensors[f"{layer}.{norm}.weight"] = np.full(make.width, 0.01)  # keeps the layer's output small
    return tensors


def _qwen(writer: gguf.GGUFWriter, config: Json, make: Maker) -> Tensors:
    width, heads = make.width, config["linear_num_value_heads"]
    values, mixed = delta_net_widths(config)
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(values)
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    return _attention(make, "blk.1") | {
        "output.weight": make.head(),
        "blk.0.attn_qkv.weight": make.noise(mixed, width),
        "blk.0.attn_gate.weight": make.noise(values, width),
        "blk.0.ssm_conv1d.weight": make.noise(mixed, config["linear_conv_kernel_dim"]),
        "blk.0.ssm_dt.bias": np.ones(heads),
        "blk.0.ssm_a": -np.ones(heads),
        "blk.0.ssm_alpha.weight": make.noise(heads, width),
        "blk.0.ssm_beta.weight": make.noise(heads, width),
        "blk.0.ssm_norm.weight": np.ones(config["linear_value_head_dim"]),
        "blk.0.ssm_out.weight": make.noise(width, values),
        "blk.0.post_attention_norm.weight": np.ones(width),
        "blk.1.attn_q.weight": make.noise(2 * width, width),  # the queries and their gates
        "blk.1.post_attention_norm.weight": np.ones(width),
    }
