"""Real agents, through `record` and `proxy`, to a scripted model that has llama.cpp's token counts."""

import json
import re
from functools import partial

import pytest

import real_agents
from helpers import command_with_url, launched, write_log
from prefixbench.core.archive import RECOVERY
from prefixbench.misses.explanation import explain
from prefixbench.strategies import handoff
from real_agents import AGENTS, CONTEXT, DETAIL, FILE, FILE_TEXT, LONG_FILE
from scripted_model import Answer, ScriptedModel, tool_names

pytestmark = pytest.mark.agents

TASKS = ["TASK1 Where are retries configured?", "TASK2 Look at that file again."]


def reading(body, path):
    """Calls whichever tool the agent offers for reading a file."""
    if "exec_command" in tool_names(body):
        return Answer("I will look.", "exec_command", {"cmd": f"cat {path.name}"})
    return Answer(
        "I will look.", "read", {"filePath" if "filePath" in json.dumps(body["tools"]) else "path": str(path)}
    )


def since_task(body):
    return json.dumps(body.get("messages") or body["input"]).rpartition("TASK")[2]


def read_then_answer(work, body):
    if not body.get("tools") or FILE_TEXT.strip() in since_task(body):
        return Answer("They are configured in one place.")
    return reading(body, work / FILE)


def find_the_detail(work, body):
    """Reads a long file in each task, and fetches it from the archive if it came shortened."""
    if "write a handoff note" in json.dumps(body):
        return Answer(handoff.laid_out(*["The notes were read."] * 5))
    if not body.get("tools"):
        return Answer("A title")
    if DETAIL in since_task(body):
        return Answer("SOLVED")
    if key := re.search(r'with key \\"(\w+)', since_task(body)):
        return Answer("", RECOVERY, {"key": key[1]})
    return reading(body, work / LONG_FILE)


def session(name, folder, script, tasks, *command):
    """Writes the agent's session to log.jsonl. Gives llama.cpp's usage for each request, and what the agent printed."""
    with (
        launched(folder / "server.log", model="weightless", context=CONTEXT) as (server, _),
        ScriptedModel(server.url, partial(script, folder / "work")) as model,
        command_with_url(*command, "--url", model.url, "--out", folder / "log.jsonl") as url,
    ):
        printed = real_agents.converse(AGENTS[name], url, folder, tasks)
    return model.usages, printed


def whole_prompt(usage):
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.fixture(scope="module")
def _downloads(tmp_path_factory):
    """Fetches llama.cpp and the model while there is still a network."""
    if not real_agents.can_isolate():
        pytest.skip("agents run only in a network namespace, which needs Linux and unshare")
    with launched(tmp_path_factory.mktemp("server") / "log", model="weightless"):
        pass


@pytest.mark.usefixtures("_downloads")
@pytest.mark.parametrize("name", AGENTS)
def test_a_session_is_recorded_with_the_servers_counts(name, tmp_path):
    real_agents.install(AGENTS[name])
    usages, _ = real_agents.on_loopback_alone(session, name, tmp_path, read_then_answer, TASKS, "record")
    text = (tmp_path / "log.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert "dummy" not in text
    assert {(line["api"], line["server"], line["error"]) for line in lines} == {(AGENTS[name].api, "llamacpp", None)}
    assert sorted(line["response"]["usage"]["prompt_tokens"] for line in lines) == sorted(map(whole_prompt, usages))
    turns = [line for line in lines if line["request"].get("tools")]
    assert [line["response"]["choices"][0]["finish_reason"] for line in turns] == ["tool_calls", "stop"] * 2
    assert all(line["complete"] and line["ttft_s"] for line in turns)
    before, last = (line["response"]["usage"] for line in turns[-2:])
    assert 0.9 * before["prompt_tokens"] < last["prompt_tokens_details"]["cached_tokens"] < last["prompt_tokens"]
    (session_id,) = {line["conversation_id"] for line in turns}
    assert (session_id is None) == (name in ("pi-chat", "pi-messages"))
    # Without the recorded usage, `explain` has to render and tokenise each prompt as llama.cpp did.
    recorded = [line["response"].pop("usage")["prompt_tokens"] for line in sorted(lines, key=lambda line: line["time"])]
    simulated = explain(write_log(tmp_path / "bare.jsonl", lines), "weightless").requests
    assert [row["prompt_tokens"] for row in simulated] == recorded


@pytest.mark.usefixtures("_downloads")
@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("strategy", ["repair", "tokenpilot", "warm_compaction"])
def test_an_agent_ends_its_tasks_through_a_strategy(name, strategy, tmp_path):
    real_agents.install(AGENTS[name])
    command = ["proxy", "--strategy", strategy]
    if strategy == "warm_compaction":
        command += ["--set", "at_turns=[3]", "--set", "tail_tokens=100"]
    _, printed = real_agents.on_loopback_alone(session, name, tmp_path, find_the_detail, TASKS, *command)
    assert ["SOLVED" in text for text in printed] == [True, True]
    text = (tmp_path / "log.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert "dummy" not in text
    assert {(line["error"], line["strategy_error"]) for line in lines} == {(None, None)}
    assert RECOVERY not in json.dumps([line["client_request"] for line in lines])
    own_requests = {"repair": set(), "tokenpilot": {"recovery"}, "warm_compaction": {"summary"}}
    assert {line["kind"] for line in lines} - {"turn"} == own_requests[strategy]
    for line in lines:
        if line["kind"] == "summary":  # it was asked for on top of the cached conversation
            usage = line["response"]["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] / 2
    assert len(explain(tmp_path / "log.jsonl").requests) == len(lines)
