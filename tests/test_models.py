import json
import os
import shutil

import numpy as np
import pytest

from helpers import launched, run
from prefixbench import UserError
from prefixbench.chat import Request, user
from prefixbench.files import cached_folder
from prefixbench.models import CPU_MODEL, Model, find_model, hub
from prefixbench.workloads import React

FILES = ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf", "m-Q8_0.gguf", "mmproj-Q8_0.gguf", "a.md"]
TEXT = "def größe(x):\n\n    return 12345 + x  # it's 日本\n"


def test_one_gguf_model_is_chosen_with_all_its_shards():
    assert hub.choose_gguf("a/b", FILES, "") == FILES[:2]
    assert hub.choose_gguf("a/b", FILES, "q8_0") == hub.choose_gguf("a/b", FILES, "m-Q8_0.gguf") == [FILES[2]]
    with pytest.raises(UserError, match="Name one file"):
        hub.choose_gguf("a/b", FILES, "Q2_K")


def test_a_gguf_repository_is_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXBENCH_CACHE", str(tmp_path))
    (tmp_path / FILES[2]).write_bytes(b"GGUF")
    monkeypatch.setattr(hub, "_download", lambda _, choose: [tmp_path / name for name in choose(FILES)])
    assert find_model.__wrapped__("a/b:Q8_0").is_gguf
    monkeypatch.setattr(hub, "_download", None)
    assert find_model.__wrapped__("a/b:Q8_0").path == tmp_path / FILES[2]


def test_a_second_run_needs_no_network(cli):
    find_model("weightless")
    result = cli("run", "smoke", "--dry-run", env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": "nowhere"})
    assert result.returncode == 0


def test_an_interrupted_build_is_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXBENCH_CACHE", str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        cached_folder("x", lambda folder: ((folder / "half").touch(), 1 / 0))
    folder = cached_folder("x", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.glob("[!.]*")] == ["whole"]


def test_a_local_gguf_file_runs_and_its_own_template_is_found_to_ignore_tools(tmp_path):
    file = shutil.copy(find_model("weightless").gguf("q8_0"), tmp_path / "my model.gguf")
    with pytest.raises(UserError, match="would measure nothing"):
        run(tmp_path / "a", "six-modes", server__model=str(file))
    result = run(tmp_path / "b", "smoke", server__model=str(file), server__chat_template="chatml-tools")
    assert set(result.summary().status) == {"ok"}
    assert result.meta["servers"]["server-1"]["model"] == "…/my model.gguf"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A model folder to alter, converted in a cache of its own."""
    folder = shutil.copytree(find_model("weightless").path, tmp_path / "model")
    monkeypatch.setattr("prefixbench.models.cached_folder", lambda _, build: build(tmp_path) or tmp_path)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "qwen3"}, "Only Llama"),
        ("config.json", {"rope_scaling": {"type": "yarn"}}, "position scaling"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "tokenizer"),
    ],
)
def test_what_cannot_be_converted_rightly_is_refused(copy, file, change, message):
    edit(copy / file, **change)
    with pytest.raises(UserError, match=message):
        Model("m", copy).gguf("q8_0")


def test_a_sentencepiece_model_tokenises_alike_after_conversion(copy, tmp_path):
    import sentencepiece

    (copy / "tokenizer.json").unlink()
    lines = [turn.inputs[0]["content"] for turn in React(turns=40).build()[0].turns]
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=copy / "tokenizer",
        vocab_size=600,
        remove_extra_whitespaces=False,
        **options,
    )
    with launched(tmp_path / "log", model=str(copy)) as (server, wait):
        found = wait(server.client.json("/tokenize", {"content": TEXT}))["tokens"]
    assert found == sentencepiece.SentencePieceProcessor(str(copy / "tokenizer.model")).encode(TEXT)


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
        ids, prompter = wait(server.engine.token_ids(server.client, server.body(request))), server.engine.prompter
    assert ids == prompter.tokenizer.encode(prompter.render(request)).ids
    found, expected = greedy_on_both(find_model(CPU_MODEL).weights(), tmp_path, ids, 48)
    assert found == expected
    assert len(set(found)) > 10


@pytest.mark.verify
def test_llama3_position_scaling_gives_transformers_greedy_tokens(copy, tmp_path):
    from safetensors.numpy import load_file, save_file

    rng = np.random.default_rng(1)
    shapes = {name: tensor.shape for name, tensor in load_file(copy / "model.safetensors").items()}
    weights = {name: rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, copy / "model.safetensors", metadata={"format": "pt"})
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    edit(copy / "config.json", rope_scaling={"rope_type": "llama3", **scaling})
    found, expected = greedy_on_both(copy, tmp_path, rng.integers(300, 9000, 300).tolist(), 16)
    assert found == expected
