"""A generated model with a long context and almost no weights. Cache rules do not depend on weights."""

import json
import shutil
from pathlib import Path

from prefixbench.files import cached_folder

WIDTH = 64
VOCABULARY = 49_152
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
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


def weightless_folder(tokenizer_folder: Path) -> Path:
    return cached_folder("models/weightless-1", lambda folder: _write(folder, tokenizer_folder))


def _write(folder: Path, tokenizer_folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))

    rng = np.random.default_rng(0)
    embeddings = rng.normal(0, 0.02, (VOCABULARY, WIDTH))
    head = np.zeros((VOCABULARY, WIDTH))
    # One dimension dominates every state and selects one plain word: random bytes would not be valid UTF-8.
    embeddings[:, 0] = 1
    head[json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]["Ġword"], 0] = 5
    tensors = {"model.embed_tokens": embeddings, "lm_head": head, "model.norm": np.ones(WIDTH)}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{norm}"] = np.ones(WIDTH)
    for matrix in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{matrix}_proj"] = rng.normal(0, 0.02, (WIDTH, WIDTH))
    weights = {f"{name}.weight": tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
