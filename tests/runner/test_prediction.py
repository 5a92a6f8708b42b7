"""What `simulate` predicts, and what its ledger advises on hybrid models."""

import json

import pytest
from test_simulate import RECURRENT, WINDOW, predict

import prefixbench
from prefixbench import UserError
from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.engines.description import describe_attached
from prefixbench.engines.facts import facts_of
from prefixbench.engines.origin import Attached
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.misses.server_side import cache_facts
from prefixbench.models.shape import Kind
from prefixbench.models.user_mark import user_mark
from prefixbench.runner.experiment import load_experiment, shipped_configs
from prefixbench.runner.prediction import load_prediction

# Its edits lie far behind the end of the prompt.
EDITING = {
    "workload": {"conversations": 1, "turns": 5, "result_tokens": 900, "system_tokens": 1500},
    "strategies": ["dynamic_system"],
}


def server_of(result):
    return result.meta["servers"]["server-1"]


def test_a_gpu_is_predicted_whatever_machine_this_is(tmp_path, monkeypatch):
    found = []
    for device in ("cpu", "cuda", "metal"):
        monkeypatch.setattr(hardware, "device", lambda device=device: device)
        result = predict(tmp_path / device, EDITING, server__engine="vllm", server__model="weightless")
        found.append((server_of(result), list(result.requests.cached_tokens)))
    assert found[0] == found[1] == found[2]
    server = found[0][0]
    assert (server["device"], server["block_tokens"], server["context"]) == ("cuda", 64, 32_768)
    assert any("an NVIDIA GPU, by the rules of vLLM 0.36" in note for note in server["notes"])
    assert any("never run" in note for note in server["notes"])


@pytest.mark.parametrize(("device", "version", "block_tokens"), [("CPU", None, 128), ("cuda", 0.32, 16)])
def test_the_named_machine_and_version_count(tmp_path, device, version, block_tokens):
    server = {"engine": "vllm", "model": "weightless", "device": device, "version": version}
    assert server_of(predict(tmp_path, EDITING | {"server": server}))["block_tokens"] == block_tokens


@pytest.mark.parametrize("name", shipped_configs())
def test_no_shipped_config_keeps_real_summaries(name):
    arms = load_prediction(lambda keys: load_experiment(name, keys | {"server.model": "weightless"})).arms
    assert all(arm.scripted_summary_tokens and arm.server.device == "cuda" for arm in arms)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"model": "owner/model-GGUF:Q8_0"}, "fetches no weights"),
        ({"model": "weightless", "version": "latest"}, "like b9222"),
        ({"model": "weightless", "engine": "sglang", "device": "metal"}, "Apple silicon"),
    ],
)
def test_what_cannot_be_predicted_is_refused(tmp_path, server, message):
    with pytest.raises(UserError, match=message):
        predict(tmp_path, {"server": server})


@pytest.mark.parametrize(
    ("engine", "flags"), [("vllm", ["--kv-offloading-size", "1"]), ("sglang", ["--enable-hierarchical-cache"])]
)
def test_an_offload_tier_saves_tokens_and_is_marked_as_only_read(tmp_path, engine, flags):
    config = {
        "server": {"engine": engine, "model": "weightless", "cache_tokens": 2048},
        "workload": {"conversations": 4, "turns": 5},
        "load": {"concurrency": 4, "one_at_a_time": True},
    }
    alone, tiered = predict(tmp_path / "a", config), predict(tmp_path / "b", config, server__args=flags)
    assert tiered.requests.cached_tokens.sum() > alone.requests.cached_tokens.sum() + 500
    assert ["never run" in json.dumps(server_of(each)) for each in (alone, tiered)] == [False, True]


@pytest.mark.parametrize(
    ("engine", "model", "flags"),
    [
        ("llamacpp", WINDOW, ["--swa-full"]),
        ("llamacpp", RECURRENT, ["--checkpoint-every-n-tokens", "128", "--batch-size", "128"]),
        ("vllm", WINDOW, ["--prefix-cache-retention-interval", "None"]),
        ("sglang", WINDOW, ["--disable-hybrid-swa-memory"]),
    ],
)
def test_the_advised_flag_helps_and_is_not_advised_again(tmp_path, engine, model, flags):
    def missing_states(name, args):
        version = "b9222" if engine == "llamacpp" else None
        server = {"engine": engine, "model": model, "version": version, "args": args}
        # Under load a turn has its whole output. SGLang keeps more of a request that makes a single token.
        load = {"concurrency": 2} if engine == "sglang" else {}
        predict(tmp_path / name, EDITING | {"server": server, "load": load})
        return [each for each in prefixbench.explain(tmp_path / name).findings if each["cause"] == "no_checkpoint"]

    (before,), after = missing_states("before", []), missing_states("after", flags)
    assert flags[0] in before["fix"]
    assert "saved state" in before["where"]
    assert sum(each["tokens_lost"] for each in after) < before["tokens_lost"] / 2
    assert not any(flags[0] in each["fix"] for each in after)


@pytest.mark.parametrize("level", ["2", "3"])
def test_an_attached_server_tells_its_kind_and_flags(level):
    resolved = Resolved(kind=Kind.RECURRENT, flags=["--hybrid-cache-checkpoints-level", level])
    config = ServerConfig(url="http://127.0.0.1:1")
    facts = cache_facts(describe_attached(Attached(facts_of("sglang"), "model"), config, resolved))
    assert (facts.needs_checkpoints, facts.may_have_windows, facts.saves_more_states) == (True, False, level == "3")


def test_the_start_of_a_users_message_is_found():
    prompter = Setup(ServerConfig(model="weightless")).prompter
    assert user_mark(prompter) == prompter._encode(["<|im_start|>user\n"])[0]
