"""Converted models against transformers. These need torch: run them with `make verify`."""

import json
import shutil

import numpy as np
import pytest

from helpers import launched
from prefixbench.core.messages import user
from prefixbench.core.prefix import as_tokens
from prefixbench.core.requests import Request
from prefixbench.models import CPU_MODEL, find_model

TEXT = "def größe(x):\n\n    return 12345 + x  # it's 日本\n"


def greedy_on_both(folder, tmp_path, prompt_ids, count):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=count)[0, len(prompt_ids) :]
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with launched(tmp_path / "log", model=str(folder), quantization="f32", args=exact) as (server, wait):
        body = {"prompt": prompt_ids, "n_predict": count, "temperature": 0, "return_tokens": True}
        return wait(server.client.json("/completion", body))["tokens"], expected.tolist()


@pytest.mark.verify
def test_the_converted_model_gives_transformers_greedy_tokens(tmp_path):
    with launched(tmp_path / "log", model=CPU_MODEL) as (server, wait):
        request = Request([user(f"Explain this code in detail.\n{TEXT}")])
        ids, prompter = wait(server.speaker.token_ids(server.client, server.body(request))), server.prompter
    assert as_tokens(ids) == prompter.tokens([request])[0]
    found, expected = greedy_on_both(find_model(CPU_MODEL).weights(), tmp_path, ids, 48)
    assert found == expected
    assert len(set(found)) > 10


@pytest.mark.verify
def test_llama3_position_scaling_gives_transformers_greedy_tokens(tmp_path):
    from safetensors.numpy import load_file, save_file

    copy = shutil.copytree(find_model("weightless").path, tmp_path / "model")
    rng = np.random.default_rng(1)
    shapes = {name: tensor.shape for name, tensor in load_file(copy / "model.safetensors").items()}
    weights = {name: rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, copy / "model.safetensors", metadata={"format": "pt"})
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "llama3", **scaling}}))
    found, expected = greedy_on_both(copy, tmp_path, rng.integers(300, 9000, 300).tolist(), 16)
    assert found == expected
