"""`as_recorded` on a log of the Responses or Messages API, against real servers."""

import asyncio
import json

import pytest

from helpers import ENGINES, by_arm, run, server_settings, write_log
from prefixbench.config.server import ServerConfig
from prefixbench.core.messages import user
from prefixbench.core.requests import Original, Request, Route
from prefixbench.core.writer import Writer
from prefixbench.servers.opening import new_server

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SYSTEM = Writer(1).prose(300)


def messages_body(turn):
    history = [{"role": "user", "content": "Read the notes."}]
    for number in range(turn):
        call = {"type": "tool_use", "id": f"call{number}", "name": "read", "input": {"path": f"{number}.txt"}}
        result = {"type": "tool_result", "tool_use_id": f"call{number}", "content": Writer(number).prose(150)}
        history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}]
    return {"model": "other", "system": SYSTEM, "messages": history, "tools": tools, "max_tokens": 32_000}


def responses_body(turn):
    history = [{"role": "user", "content": "Read the notes."}]
    for number in range(turn):
        call = {"type": "function_call", "call_id": f"call{number}", "name": "read", "arguments": '{"path": "a.txt"}'}
        result = {"type": "function_call_output", "call_id": f"call{number}", "output": Writer(number).prose(150)}
        history += [call, result]
    tools = [{"type": "function", "name": "read", "description": "Read a file.", "parameters": SCHEMA}]
    return {"model": "other", "instructions": SYSTEM, "input": history, "tools": tools}


BODIES = {"messages": messages_body, "responses": responses_body}


def log_of(folder, api):
    return str(write_log(folder / f"{api}.jsonl", [BODIES[api](turn) for turn in range(3)]))


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_the_logs_own_api_gives_the_counts_of_the_chat_form(engine, tmp_path):
    cases = {api: {"workload": {"path": log_of(tmp_path, api), "server": engine}} for api in BODIES}
    config = {"server": server_settings(engine, context=4096), "strategies": ["as_recorded", "correct"], "cases": cases}
    result = run(tmp_path / "run", config)
    assert list(by_arm(result).error.dropna()) == []
    for api in BODIES:
        own, chat = (result.requests[result.requests.arm == f"{api}/{name}"] for name in config["strategies"])
        assert (set(own.api), set(chat.api)) == ({api}, {"chat"})
        for count in ("prompt_tokens", "cached_tokens", "output_tokens"):
            assert list(own[count]) == list(chat[count]), (api, count)
        assert own.cached_tokens.iloc[-1] > 300


def test_a_server_without_the_api_gets_the_chat_form_and_the_run_says_so(tmp_path, fake):
    config = {"workload": {"path": log_of(tmp_path, "messages")}, "strategies": ["as_recorded"]}
    result = run(tmp_path / "run", config, server__url=fake().url)
    assert (set(result.requests.api), set(result.requests.status)) == ({"chat"}, {"ok"})
    assert "Messages API were sent in chat form" in str(list(result.passes.warnings))


def test_the_arms_salt_goes_along_and_an_absent_route_is_tried_once(fake, tmp_path):
    old_vllm = fake(pages={"/v1/models": b'{"data": [{"id": "m", "owned_by": "vllm"}]}'})

    async def send_twice():
        async with new_server(ServerConfig(url=old_vllm.url), tmp_path / "log") as server:
            server.salt = "arm"
            route = Route(original=Original("messages", messages_body(0)))
            return [await server.send(Request([user("Hello.")]), route) for _ in range(2)]

    assert [reply.why_chat for reply in asyncio.run(send_twice())] == ["this server lacks that API"] * 2
    assert old_vllm.paths.count("/v1/messages") == 1
    assert old_vllm.bodies[-1]["cache_salt"] == "arm"


@pytest.mark.parametrize(("counts", "cached_tokens"), [("always", [0] * 3), ("never", [None] * 3)])
def test_sglangs_messages_api_leaves_the_count_out_on_a_miss(counts, cached_tokens, tmp_path, fake):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 2000, "output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ok"}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
    stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    pages = {"/v1/models": b'{"data": [{"id": "m", "owned_by": "sglang"}]}', "/v1/messages": stream.encode()}
    config = {"workload": {"path": log_of(tmp_path, "messages")}, "strategies": ["as_recorded"]}
    config["server"] = {"url": fake(pages=pages, counts=counts).url, "extra_body": {"ignore_eos": None}}
    run(tmp_path / "run", config)
    lines = [json.loads(line) for line in (tmp_path / "run" / "requests.jsonl").read_text().splitlines()]
    assert [line["cached_tokens"] for line in lines] == cached_tokens


def test_a_logs_own_salts_still_keep_its_requests_apart(tmp_path, fake):
    messages = [{"role": "system", "content": SYSTEM}, user("Hello.")]
    lines = [{"model": "m", "messages": messages, "cache_salt": salt, "user": str(n)} for n, salt in enumerate("aba")]
    config = {"workload": {"path": str(write_log(tmp_path / "log.jsonl", lines))}, "strategies": ["as_recorded"]}
    server = fake()
    for name in ("first", "again"):
        cached = run(tmp_path / name, config, server__url=server.url).requests.cached_tokens
        assert [tokens > 300 for tokens in cached] == [False, False, True]
