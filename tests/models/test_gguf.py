"""A GGUF file gives its shape, template and tokenizer."""

import json
import random
import shutil

import gguf
import pytest

from helpers import launched, write_log
from prefixbench import UserError
from prefixbench.core.messages import user
from prefixbench.core.requests import Request
from prefixbench.core.writer import Writer
from prefixbench.models import WEIGHTLESS_MODELS, Model, convert, find_model, gguf_tokenizer
from prefixbench.models.gguf_file import read_gguf
from prefixbench.models.tokenizer import load_tokenizer

PIECES = [
    *"def größe(x): it's I'LL camelCase HTTPServer 1234567 3.14 日本語 ひらがな naïve e\u0301 नमस्ते Привет 🙂".split(),
    *[" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "/", "//\n", "...", '{"a":', "_x", "<|im_start|>", "<s>", "$"],
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=40)) for seed in range(30)] + [Writer(1).prose(300)]


def write(path, architecture, metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Model(path.name, path)


def assert_tokenises_like_llamacpp(file, tmp_path):
    tokenizer = load_tokenizer(Model("m", file), through_transformers=False)
    with launched(tmp_path / "log", model=str(file)) as (server, wait):
        for text in TEXTS:
            assert tokenizer.encode(text).ids == wait(server.client.json("/tokenize", {"content": text}))["tokens"], (
                text
            )
        request = Request([user(TEXTS[0])])
        expected = wait(server.speaker.token_ids(server.client, server.body(request)))
        assert list(map(ord, server.prompter.tokens([request])[0])) == expected


@pytest.mark.parametrize(
    "name",
    [name if name == "qwen35" else pytest.param(name, marks=pytest.mark.engines) for name in gguf_tokenizer.SPLITS],
)
def test_each_way_of_splitting_text_gives_llamacpps_ids(tmp_path, monkeypatch, name):
    monkeypatch.setitem(convert.PRE_TOKENIZERS, ("Digits", "ByteLevel"), name)
    convert.write_gguf(find_model("weightless"), tmp_path / "m.gguf", "q8_0", None)
    assert_tokenises_like_llamacpp(tmp_path / "m.gguf", tmp_path)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma4", marks=pytest.mark.engines)])
def test_a_sentencepiece_vocabulary_gives_llamacpps_ids(tmp_path, monkeypatch, kind):
    import sentencepiece

    folder = shutil.copytree(find_model("weightless").path, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([Writer(seed).prose(100) for seed in range(40)] + TEXTS[:2]),
        model_prefix=folder / "tokenizer",
        vocab_size=700,
        remove_extra_whitespaces=False,
        **options,
    )
    if kind == "gemma4":  # the same pieces, with merges in place of scores
        pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).id_to_piece(list(range(700)))
        pairs = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]

        def add_gemma4(writer, _):
            writer.add_string("tokenizer.ggml.model", kind)
            writer.add_token_merges([f"{left} {right}" for left, right in pairs if left in pieces and right in pieces])

        monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_model", add_gemma4)
    convert.write_gguf(Model("m", folder), tmp_path / "m.gguf", "q8_0", None)
    assert_tokenises_like_llamacpp(tmp_path / "m.gguf", tmp_path)


def test_an_unknown_way_of_splitting_text_is_not_guessed(tmp_path):
    model = write(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"})
    assert not model.has_tokenizer


@pytest.mark.parametrize("name", WEIGHTLESS_MODELS)
def test_both_forms_of_a_model_have_the_same_layers(name):
    folder = find_model(name)
    file = Model("m", folder.gguf("q8_0"))
    for field in ("kind", "full_layers", "window_layers", "window_tokens", "recurrent_layers", "context_tokens"):
        assert getattr(file.shape, field) == getattr(folder.shape, field)
    assert file.kv_bytes_per_token(2) == folder.kv_bytes_per_token(2)
    assert file.needs_checkpoints == (name != "weightless")
    assert file.shape.parameters == pytest.approx(folder.shape.parameters, rel=0.05)
    assert file.own_template == folder.own_template


@pytest.mark.parametrize(
    ("architecture", "values", "layers", "token_bytes"),
    [
        ("llama", {"attention.sliding_window": 4096}, (12, 0, 0), 12 * 512),
        ("gemma3", {"attention.sliding_window": 512, "attention.key_length": 192}, (2, 10, 0), 12 * 1024),
        (
            "gemma4",
            {
                "attention.sliding_window": 512,
                "attention.sliding_window_pattern": [True, True, False] * 4,
                "attention.shared_kv_layers": 6,
                "attention.key_length_swa": 32,
                "attention.value_length_swa": 32,
            },
            (2, 4, 0),
            2 * 512 + 4 * 256,
        ),
        ("lfm2", {"attention.head_count_kv": [0, 0, 2] * 4, "shortconv.l_cache": 3}, (4, 0, 8), 4 * 512),
        (
            "nemotron_h",
            {"attention.head_count_kv": [0, 0, 2] * 4, "feed_forward_length": [0, 9, 0] * 4, "ssm.conv_kernel": 4},
            (4, 0, 4),
            4 * 512,
        ),
        (
            "deepseek2",
            {"attention.key_length_mla": 192, "attention.kv_lora_rank": 512, "rope.dimension_count": 64},
            (12, 0, 0),
            12 * 576 * 2,
        ),
    ],
)
def test_layers_are_counted_as_llamacpp_counts_them(tmp_path, architecture, values, layers, token_bytes):
    usual = {"block_count": 12, "embedding_length": 512, "attention.head_count": 8, "attention.head_count_kv": 2}
    metadata = {f"{architecture}.{key}": value for key, value in (usual | values).items()}
    shape = write(tmp_path / "m.gguf", architecture, metadata).shape
    assert (shape.full_layers, shape.window_layers, shape.recurrent_layers) == layers
    assert shape.kv_bytes_per_token(2) == token_bytes


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    whole = find_model("weightless").gguf("q8_0").read_bytes()
    for length in (0, 4, 20, 300, 100_000, len(whole) - 1000):
        (tmp_path / "m.gguf").write_bytes(whole[:length])
        with pytest.raises(UserError, match="damaged"):
            read_gguf(tmp_path / "m.gguf")


def test_damage_anywhere_gives_a_shape_or_one_sentence(tmp_path):
    values = {"llama.block_count": 2, "llama.embedding_length": 64, "llama.attention.head_count": [1, 1]}
    whole, refused = write(tmp_path / "m.gguf", "llama", values).path.read_bytes(), 0
    for at in range(len(whole)):
        (tmp_path / "m.gguf").write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            assert Model("m", tmp_path / "m.gguf").shape.full_layers
        except UserError:
            refused += 1
    assert refused > len(whole) / 2


def test_shards_are_added_up_and_a_missing_one_is_named(tmp_path):
    first, second = (tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    write(first, "llama", {"split.no": 0, "split.count": 2})
    with pytest.raises(UserError, match="00002-of"):
        read_gguf(first)
    write(second, "llama", {"split.no": 1, "split.count": 2})
    assert read_gguf(first).size_bytes == first.stat().st_size + second.stat().st_size
    with pytest.raises(UserError, match="first file"):
        read_gguf(second)


def test_explain_counts_alike_with_a_gguf_file_and_its_folder(tmp_path, cli):
    model = find_model("weightless-window")
    log = write_log(tmp_path / "log.jsonl", [{"messages": [user(text)]} for text in TEXTS[-1:] * 2])
    counts = []
    for name in (model.gguf("q8_0"), model.name):
        result = cli("explain", log, "--model", name, "--chat-template", "chatml-tools", "--format", "json")
        found = json.loads(result.stdout)
        counts.append([request["reusable_tokens"] for request in found["requests"]])
    assert counts[0][1] > 250
    assert counts[0] == counts[1]
