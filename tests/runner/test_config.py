import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from prefixbench import UserError
from prefixbench.core import hardware
from prefixbench.runner.config import json_schema
from prefixbench.runner.experiment import load_experiment, shipped_configs

CLEAN = "server:\n  engine: vllm\nworkload: {kind: react, turns: 3}\nstrategies:\n  - correct\n  - sliding_window:\n"


def load(tmp_path, content, **overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_experiment(path, overrides)


@pytest.mark.parametrize("name", shipped_configs())
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_shipped_configs_are_valid(name, device, monkeypatch):
    monkeypatch.setattr(hardware, "device", lambda: device)
    assert load_experiment(name).arms


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("vllm", "vLLM").replace("react", "ReAct").replace("correct", "Correct"),
        CLEAN + "load:\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert load(tmp_path, saved).arms == load(tmp_path, CLEAN).arms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("server: {modle: x}", "did you mean 'model'"),
        ("stratgies: [correct]", "did you mean 'strategies'"),
        ("workload: {Turns: 2}", "did you mean 'turns'"),
        ("strategies: [sliding_windw]", "did you mean 'sliding_window'"),
        ("strategies: [{sliding_window: {mesages: 2}}]", "did you mean 'messages'"),
        ("strategies: [{sliding_window: {messages: 0}}]", "greater than 0"),
        ("strategies: [correct, correct]", "Two arms"),
        ("strategies: [no.such.Thing]", "Cannot import"),
        ("workload: {turns: 0}", "In 'workload.turns'"),
        ("workload: {turns: yes}", "not a switch"),
        ("repeats: 1\nrepeats: 2", "line 2: 'repeats' is set twice"),
        ("server:\n\tmodel: x", "line 2"),
        ("- correct", "not a config"),
        ("server: {url: 'localhost:8000'}", "in full"),
        ("server: {url: 'http://me:pw@127.0.0.1'}", "no password"),
        ("server: {args: ['--host=0.0.0.0']}", "loopback"),
        ("server: {args: [--api_key, x]}", "saved with the run"),
        ("sweep: {load.concurency: [1]}", "did you mean 'concurrency'"),
        ("a: " + "[" * 5000, "levels"),
        ("a: &a [*a]", "levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "values"),
        ("? [a, b]\n: 1", "a key must be a name"),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 200 + "]", "MiB of text"),
        ("load: {concurrency: 1000000000}", "'load.concurrency'.* 10000"),
        ("load: {side_per_s: 1000000000}", "'load.side_per_s'.* 10000"),
        ("server: {slots: 1000000000}", "'server.slots'.* 10000"),
        ("server: {context: 1000000000}", "'server.context'"),
        ("summary_tokens: 1000000000", "'summary_tokens'"),
        ("workload: {conversations: 100000, turns: 100, result_tokens: 1000}", "limit of 250,000,000"),
        ("workload: {conversations: 1000, turns: 100}\nrepeats: 1000", "limit of 250,000,000"),
        ("workload: {kind: tasks, tasks: 100000, calls: 100000}", "limit of 10,000 turns"),
        ("workload: {kind: recall, turns: 1000, turn_tokens: 2000000}", "20,000,000 tokens"),
        ("workload: {path: trace.jsonl, block_tokens: 1000000000}", "limit is 100,000"),
        (f"sweep: {{workload.seed: &a {list(range(1, 200))}, workload.turns: *a}}", "10,000 arms"),
        ("# caf\xe9".encode("latin-1"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_sweeps_are_crossed_and_an_override_ends_one(tmp_path):
    text = CLEAN + "sweep: {load.concurrency: [1, 4], strategies.sliding_window.messages: [2, 8]}"
    arms = load(tmp_path, text).arms
    assert len(arms) == 8
    assert arms[-1].name == "sliding_window concurrency=4 messages=8"
    assert (arms[-1].load.concurrency, arms[-1].strategy.build().messages) == (4, 8)
    assert {arm.load.concurrency for arm in load(tmp_path, text, **{"load.concurrency": 2}).arms} == {2}


def test_an_accelerator_gets_a_larger_workload_unless_the_user_sets_it(monkeypatch):
    small = load_experiment("six-modes").config.workload if hardware.device() == "cpu" else None
    monkeypatch.setattr(hardware, "device", lambda: "cuda")
    large = load_experiment("six-modes", {"workload.turns": 2}).config.workload
    assert (large.turns, large.conversations) == (2, 8)
    assert small is None or small.conversations == 3


def test_the_published_schema_is_current_and_fits_every_shipped_config():
    schema = json.loads((Path(__file__).parents[2] / "configs" / "schema.json").read_text())
    assert schema == json_schema(), "run: prefixbench schema > configs/schema.json"
    for path in shipped_configs().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"workload": {"kind": "react", "turn": 3}}, schema)
