"""`python perf/random_model.py FOLDER [LAYERS]`: writes a model of the GPU default's size, with random weights.

It is for timing a GPU that has no network: prefill does the same work whatever the values. It always answers `word`.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from prefixbench.models import CPU_MODEL, find_model
from prefixbench.models.weightless import PLAIN, Maker

# The layers of Qwen3-4B, in Llama's architecture, which prefixbench can convert. The vocabulary is a third of its.
LAYERS, WIDTH, FEED_FORWARD_WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 36, 2560, 9728, 32, 8, 128
DOMINANT_VALUE = 1000  # in the dimension that selects the word: more than all the layers together add to it


def write(folder: Path, layers: int) -> None:
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_model(CPU_MODEL).path / name, folder / name)
    config = PLAIN | {
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD_WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "torch_dtype": "float16",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    make = Maker(config, folder)
    embeddings = make.embeddings()
    embeddings[:, 0] = DOMINANT_VALUE
    ends = {"model.embed_tokens": embeddings, "model.norm": np.ones(WIDTH), "lm_head": make.head()}
    layer = {
        "input_layernorm": np.ones(WIDTH),
        "self_attn.q_proj": make.noise(HEADS * HEAD_SIZE, WIDTH),
        "self_attn.k_proj": make.noise(KV_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.v_proj": make.noise(KV_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.o_proj": make.noise(WIDTH, HEADS * HEAD_SIZE),
        "post_attention_layernorm": np.ones(WIDTH),
        "mlp.gate_proj": make.noise(FEED_FORWARD_WIDTH, WIDTH),
        "mlp.up_proj": make.noise(FEED_FORWARD_WIDTH, WIDTH),
        "mlp.down_proj": make.noise(WIDTH, FEED_FORWARD_WIDTH),
    }
    ends, layer = ({name: values.astype(np.float16) for name, values in part.items()} for part in (ends, layer))
    save_file({f"{name}.weight": values for name, values in ends.items()}, folder / "ends.safetensors")
    for number in range(layers):
        tensors = {f"model.layers.{number}.{name}.weight": values for name, values in layer.items()}
        save_file(tensors, folder / f"layer-{number:02}.safetensors")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or Path(sys.argv[1]).exists():
        sys.exit("Name a new folder, such as random-weights-4b.")
    write(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else LAYERS)
