import json
import os
import shutil

import pytest

from helpers import launched, run
from prefixbench import UserError
from prefixbench.core.files import cached_folder
from prefixbench.models import Model, find_model, hub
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
