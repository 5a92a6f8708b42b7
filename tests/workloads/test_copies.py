"""Copies of a log's conversations."""

import json

from helpers import assistant, simulate, system, write_log
from prefixbench.core.messages import tool_call, tool_result, user
from prefixbench.workloads import Logged


def log(tmp_path):
    messages = [system("rule " * 300), user("question " * 100), tool_call("call00001", "read", {})]
    messages += [tool_result("call00001", json.dumps({"text": "line " * 200})), assistant("Done."), user("Thanks.")]
    lines = [{"timestamp": 1.7e9 + 5 * count, "request": {"messages": messages[:count]}} for count in (2, 4, 6)]
    return str(write_log(tmp_path / "log.jsonl", lines))


def test_copies_keep_the_pauses_and_the_json_of_results(tmp_path):
    original, *copies = Logged(path=log(tmp_path), fill_to=3).build()
    assert len({each.id for each in (original, *copies)}) == 3
    for copy in copies:
        assert [turn.pause_s for turn in copy.turns] == [turn.pause_s for turn in original.turns] == [0, 10, 10]
        assert json.loads(copy.turns[1].inputs[0]["content"])["text"] == "line " * 200


def test_copies_share_the_system_prompt_and_nothing_else(tmp_path):
    config = {"server": {"engine": "sglang", "model": "weightless"}, "workload": {"path": log(tmp_path), "fill_to": 4}}
    requests = simulate(tmp_path / "run", config | {"strategies": ["as_recorded", "correct"]}).requests
    for _, arm in requests.groupby("arm"):
        assert list(arm[arm.turn == 0].cached_tokens.between(300, 315)) == [False, True, True, True]
        later, earlier = arm[arm.turn == 2], arm[arm.turn == 1]
        assert (later.cached_tokens.to_numpy() >= earlier.prompt_tokens.to_numpy()).all()
        assert (later.cached_tokens < later.prompt_tokens - 3).all()
