"""Writes a Llama-architecture safetensors model, or a generated one, as GGUF, without torch."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.models import Model, Quantization, weightless_gguf

FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0", "q4_0": "MOSTLY_Q4_0"}
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp names each way of splitting text. With a wrong name it tokenises differently, and says nothing.
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm", (LLAMA3_SPLIT, "ByteLevel"): "llama-bpe"}


def write_gguf(model: Model, target: Path, quantization: Quantization, template: Path | None) -> None:
    architecture = weightless_gguf.ARCHITECTURES.get(model.config["model_type"], "llama")
    writer = gguf.GGUFWriter(target, architecture, use_temp_file=True)
    writer.add_name(Path(model.name).name)
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[quantization]])
    _add_shape(writer, model)
    _add_vocabulary(writer, model, template)
    wanted = Type[quantization.upper()]
    if architecture == "llama":
        _add_tensors(writer, model, wanted)
    else:
        for name, values in weightless_gguf.add_layers(writer, model).items():
            _add_tensor(writer, name, values.astype(np.float32), wanted)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _unsupported(model: Model, what: str) -> UserError:
    return UserError(f"{model.name} cannot be converted, because of {what}: use a GGUF file of it.")


def _add_shape(writer: gguf.GGUFWriter, model: Model) -> None:
    config = model.config
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta", 10_000)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(int(head_size * config.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(theta)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, theta, head_size))
    elif scaling != "default":
        raise _unsupported(model, f"its '{scaling}' position scaling")


def _llama3_divisors(rope: Json, theta: float, head_size: int) -> NDArray[Any]:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    rotations = rope["original_max_position_embeddings"] / (
        2 * np.pi * theta ** (np.arange(0, head_size, 2) / head_size)
    )
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _add_vocabulary(writer: gguf.GGUFWriter, model: Model, template: Path | None) -> None:
    size = model.config["vocab_size"]
    tokenizer = model.read("tokenizer.json")
    tokens: list[bytes] = [f"[PAD{number}]".encode() for number in range(size)]
    types = [gguf.TokenType.UNUSED] * size
    is_byte_level = "ByteLevel" in json.dumps(tokenizer.get("pre_tokenizer"))
    if is_byte_level:
        steps = tokenizer["pre_tokenizer"].get("pretokenizers") or [tokenizer["pre_tokenizer"]]
        splits = tuple(step.get("pattern", {}).get("Regex") or step["type"] for step in steps)
        if splits not in PRE_TOKENIZERS or tokenizer.get("normalizer"):
            raise _unsupported(model, "how its tokenizer splits text")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(PRE_TOKENIZERS[splits])
        for text, number in tokenizer["model"]["vocab"].items():
            tokens[number], types[number] = text.encode(), gguf.TokenType.NORMAL
    elif (model.path / "tokenizer.model").is_file():
        scores = [0.0] * size
        for number, piece in enumerate(gguf.SentencePieceVocab(model.path).sentencepiece_tokens()):
            tokens[number], scores[number], types[number] = piece
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(scores)
    else:
        raise _unsupported(model, "its kind of tokenizer")
    for added in tokenizer.get("added_tokens", ()):
        if added["id"] < size and types[added["id"]] != gguf.TokenType.UNKNOWN:
            tokens[added["id"]] = added["content"].encode()
            types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special = gguf.SpecialVocab(model.path, load_merges=is_byte_level, n_vocab=size)
    if template:
        special.chat_template = template.read_text(encoding="utf-8-sig")
    special.add_to_gguf(writer, quiet=True)


def _add_tensors(writer: gguf.GGUFWriter, model: Model, wanted: Type) -> None:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotated_heads = {"q_proj": heads, "k_proj": config.get("num_key_value_heads") or heads}
    for file in sorted(model.weights().glob("*.safetensors")):
        for name, stored in SafetensorsLocal(file).tensors.items():
            if name.endswith(".inv_freq"):
                continue
            target = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if target is None or stored.dtype not in ("F32", "F16", "BF16"):
                raise _unsupported(model, f"its {stored.dtype} tensor {name}")
            values = _floats(stored)
            if count := rotated_heads.get(name.split(".")[-2]):
                # transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs.
                values = values.reshape(count, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            _add_tensor(writer, target, values, wanted)


def _add_tensor(writer: gguf.GGUFWriter, name: str, values: NDArray[np.float32], wanted: Type) -> None:
    fits = values.ndim == 2 and values.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
    kind = wanted if fits and "conv1d" not in name else Type.F32  # llama.cpp convolves only 32-bit values
    if kind == Type.Q4_0 and not name.startswith("blk."):
        kind = Type.Q8_0  # the embeddings and the output suffer most from 4 bits
    writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)


def _floats(stored: LocalTensor) -> NDArray[np.float32]:
    return gguf.dequantize(np.asarray(stored.mmap_bytes()), Type[stored.dtype]).reshape(stored.shape)
