"""Real agents, through `record`, to a scripted model that has llama.cpp's token counts."""

import json
from functools import partial

import pytest

import real_agents
from helpers import command_with_url, launched
from real_agents import AGENTS, CONTEXT, FILE, FILE_TEXT
from scripted_model import Answer, ScriptedModel

pytestmark = pytest.mark.agents

TASKS = ["TASK1 Where are retries configured?", "TASK2 Look at that file again."]


def read_then_answer(work, body):
    """Reads the file once in each task, with whichever tool the agent offers for that."""
    tools = {tool.get("function", tool).get("name"): json.dumps(tool) for tool in body.get("tools", ())}
    since_task = json.dumps(body.get("messages") or body["input"]).rpartition("TASK")[2]
    if not tools or FILE_TEXT.strip() in since_task:
        return Answer("They are configured in one place.")
    if "exec_command" in tools:
        return Answer("I will look.", "exec_command", {"cmd": f"cat {FILE}"})
    return Answer("I will look.", "read", {"filePath" if "filePath" in tools["read"] else "path": str(work / FILE)})


def record_session(name, folder):
    """Writes the agent's session to log.jsonl, and gives the usage that llama.cpp reported for each request."""
    with (
        launched(folder / "server.log", model="weightless", context=CONTEXT) as (server, _),
        ScriptedModel(server.url, partial(read_then_answer, folder / "work")) as model,
        command_with_url("record", "--url", model.url, "--out", folder / "log.jsonl") as url,
    ):
        real_agents.converse(AGENTS[name], url, folder, TASKS)
    return model.usages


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
    usages = real_agents.on_loopback_alone(record_session, name, tmp_path)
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
    (session,) = {line["conversation_id"] for line in turns}
    assert (session is None) == (name in ("pi-chat", "pi-messages"))
