"""What a replay takes from a log, beside its turns."""

import pytest

from helpers import assistant, by_arm, simulate, system, write_log
from prefixbench import UserError
from prefixbench.core.messages import user
from prefixbench.core.writer import Writer

WEIGHTLESS = {"server": {"model": "weightless", "engine": "sglang"}}


def growing(turns, turn_tokens):
    history = [system("Be brief.")]
    for turn in range(turns):
        history = [*history, user(Writer(turn).prose(turn_tokens))]
        yield {"session_id": "s", "time": 10 * turn + 10, "max_tokens": 9, "messages": history}
        history = [*history, assistant("Done.")]


def test_a_log_brings_its_own_context(tmp_path):
    log = write_log(tmp_path / "log", growing(4, 11_000))
    config = {"server": {"model": "weightless", "context": 4096}, "workload": {"kind": "react"}}
    assert by_arm(simulate(tmp_path / "run", config, workload__path=str(log))).turns.iloc[0] == 4


def test_a_replay_of_a_small_part_must_be_asked_for(tmp_path):
    config = {"server": {"model": "weightless", "cache_tokens": 2048, "engine": "sglang"}}
    config["workload"] = {"path": str(write_log(tmp_path / "log", growing(5, 1000)))}
    with pytest.raises(UserError, match="Only 1 of the log's 5 turns"):
        simulate(tmp_path / "a", config)
    assert by_arm(simulate(tmp_path / "b", config, server__context=2048)).turns.iloc[0] == 1


def test_side_requests_go_in_their_place_unchanged_and_are_no_conversation(tmp_path):
    first, *later = growing(3, 50)
    title = {"session_id": "s", "time": 15, "max_tokens": 9, "messages": [system("Write a title."), user("Hello")]}
    config = WEIGHTLESS | {"workload": {"path": str(write_log(tmp_path / "log", [first, title, *later]))}}
    result = simulate(tmp_path / "run", config | {"strategies": ["as_recorded", "dynamic_system"]})
    requests = result.requests
    assert list(requests.kind) == ["turn", "auxiliary", "turn", "turn"] * 2
    assert requests[requests.kind == "auxiliary"].prompt_tokens.nunique() == 1
    assert list(by_arm(result).conversations) == [1, 1]


def test_an_image_becomes_words_that_change_with_it(tmp_path):
    def asking(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": Writer(1).prose(200)}]
        return {"session_id": url, "messages": [{"role": "user", "content": parts}]}

    log = write_log(tmp_path / "log", [asking("data:a"), asking("data:b")])
    result = simulate(tmp_path / "run", WEIGHTLESS | {"workload": {"path": str(log)}})
    assert result.requests.cached_tokens[1] < 20
    assert "image_url" not in (result.folder / "text/prompts.jsonl").read_text()
    assert any("2 image" in note for note in result.meta["notes"])
