"""Logs of requests in the three APIs, and the ways in which files are saved."""

import gzip
import json

import pytest
import zstandard

from helpers import assistant, system, write_log
from prefixbench import UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import text_of, user
from prefixbench.logs.base import LeftOut
from prefixbench.logs.log import read_log

CHAT = [system("Be brief."), user("One?"), assistant("Yes."), user("Two?")]
BODIES = [{"model": "m", "messages": CHAT[:end]} for end in (2, 4)]
LINES = "".join(json.dumps(body) + "\n" for body in BODIES).encode()
INDENTED = "".join(json.dumps(body, indent=2) + "\n" for body in BODIES).encode()
OUTPUT = [{"type": "message", **assistant([{"type": "output_text", "text": "Yes."}])}]


def read(tmp_path, values, **options):
    return read_log(write_log(tmp_path / "log.jsonl", values), **options)


def counts(call):
    return call.reply.prompt_tokens, call.reply.cached_tokens, call.reply.output_tokens


def test_a_recorded_line_names_its_api_and_server(tmp_path):
    body = {"system": [{"type": "text", "text": "x-anthropic-billing-header: cch=12345;"}], "messages": CHAT[1:2]}
    response = {"choices": [{"message": CHAT[2], "finish_reason": "length"}], "usage": {"prompt_tokens": 9}}
    line = {"time": 5, "api": "messages", "utc_offset_s": 3600, "request": body, "response": response}
    named, unnamed = read(tmp_path, [line | {"server": "vllm"}, line | {"server": None}], server="sglang").calls
    assert (named.api, named.server, named.utc_offset_s, named.body) == ("messages", "vllm", 3600, body)
    assert (list(named.request.messages), named.reply.finish_reason) == (CHAT[1:2], "length")
    assert (unnamed.server, "cch=12345" in text_of(unnamed.request.messages[0])) == ("sglang", True)
    with pytest.raises(UserError, match="did you mean 'vllm'"):
        read(tmp_path, [line], server="vlm")


def test_native_responses_give_the_reply_and_the_whole_prompt_size(tmp_path):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5, "output_tokens": 2}
    anthropic = {"type": "message", "content": [{"type": "text", "text": "Yes."}], "stop_reason": "end_turn"}
    openai = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 2}
    lines = [
        {"request": {"messages": CHAT[1:2]}, "response": anthropic | {"usage": usage}},
        {"request": {"model": "m", "input": "One?"}, "response": {"output": OUTPUT, "usage": openai}},
    ]
    calls = read(tmp_path, lines).calls
    assert [call.api for call in calls] == ["messages", "responses"]
    for call in calls:
        assert (counts(call), call.reply.message, call.reply.finish_reason) == ((100, 90, 2), CHAT[2], "stop")


@pytest.mark.parametrize("answer", [{"output": OUTPUT}, {"choices": [{"message": CHAT[2]}]}])
def test_a_previous_response_is_written_out_or_counted_as_missing(tmp_path, answer):
    body = {"model": "m", "instructions": "Be brief."}
    lines = [
        {"request": body | {"input": "One?"}, "response": answer | {"id": "r1"}},
        {"request": body | {"input": "Two?", "previous_response_id": "r1"}},
    ]
    log = read(tmp_path, lines)
    assert (list(log.calls[1].request.messages), bool(log.left_out)) == (CHAT, False)
    assert "previous_response_id" not in log.calls[1].body
    assert read(tmp_path, lines[1:]).left_out == LeftOut(parts=1)


@pytest.mark.parametrize("key", ["messages", "input"])
def test_options_are_kept_and_secrets_are_not(tmp_path, key):
    options = {"cache_salt": "s", "lora": [{"id": 0, "scale": 1}], "parallel_tool_calls": False}
    body = {key: CHAT, **options, "cache_prompt": False, "api_key": "secret", "id_slot": 3, "extra_headers": {"a": 1}}
    (call,) = read(tmp_path, [body]).calls
    assert (call.request.options, call.request.cache) == (options, "bypass")
    assert not (call.body or {}).keys() & {"api_key", "id_slot", "extra_headers"}


def test_a_remote_tool_is_not_kept_for_a_replay(tmp_path):
    tools = [{"type": "function", "name": "ls"}, {"type": "mcp", "authorization": "secret"}]
    (call,) = read(tmp_path, [{"input": CHAT, "tools": tools}]).calls
    assert call.body["tools"] == tools[:1]


def test_bodies_share_their_history(tmp_path):
    first, second = read(tmp_path, [{"input": body["messages"]} for body in BODIES]).calls
    assert first.body["input"][1] is second.body["input"][1]
    assert first.request.messages[1] is second.request.messages[1]


def test_a_prefilled_reply_is_one_request_and_keeps_its_thinking(tmp_path):
    messages = [*CHAT, assistant("{", thinking="Hm.")]
    (call,) = read(tmp_path, [{"messages": messages, "continue_final_message": True}]).calls
    assert list(call.request.messages) == messages


@pytest.mark.parametrize(
    "saved",
    [
        INDENTED,
        INDENTED.replace(b"\n", b"\r\n"),
        b"Starting v1.2\n[INFO] ready\n=====\nPort: 8000\n" + LINES,
        b'{"level": "info", "msg": "ready"}\n' + LINES,
        b"Starting\n" + INDENTED,
        zstandard.compress(LINES),
        zstandard.compress(LINES[:30]) + zstandard.compress(LINES[30:]),
    ],
)
def test_a_log_reads_alike_under_a_banner_indented_or_compressed(tmp_path, saved):
    (tmp_path / "log.jsonl.zst").write_bytes(saved)
    log = read_log(tmp_path)
    assert ([list(call.request.messages) for call in log.calls], log.notes) == ([CHAT[:2], CHAT], [])


@pytest.mark.parametrize(
    "damaged",
    [
        LINES + b"oops\n",
        b'the end of a line"}]}\n' + LINES,
        INDENTED + INDENTED[:40],
        zstandard.compress(LINES) + zstandard.compress(LINES)[:12],
    ],
)
def test_what_cannot_be_read_is_counted(tmp_path, damaged):
    (tmp_path / "a.jsonl").write_bytes(damaged)
    (tmp_path / "b.json").write_text('{"name": "package"}')
    log = read_log(tmp_path)
    assert (len(log.calls), log.left_out, str(log.left_out)) == (2, LeftOut(lines=1, files=1), "1 line, 1 file")


def test_half_a_character_becomes_the_replacement_character(tmp_path):
    (call,) = read(tmp_path, [{"messages": [user("\ud83d \U0001f600 \\ud83d \udc00")]}]).calls
    assert text_of(call.request.messages[0]) == "\ufffd \U0001f600 \\ud83d \ufffd"


def test_copies_count_once_but_retries_do_not(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES * 2)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(LINES * 2))
    assert len(read_log(tmp_path).calls) == 4
    timed = [{"time": time, "request": BODIES[0]} for time in (1.5, 2.5, 3.5)]
    log = read(tmp_path, [*timed[:2], *timed])
    assert ([call.sent_s for call in log.calls], bool(log.left_out)) == ([1.5, 2.5, 3.5], False)


@pytest.mark.parametrize(
    "content",
    [
        {"info": {"id": "ses_1"}, "messages": [{"info": {"role": "user"}, "parts": []}]},
        {"id": "msg_1", "sessionID": "ses_1", "role": "user"},
        {"uuid": "1", "sessionId": "s", "type": "user", "message": {"role": "user", "parts": [{"text": "Hi"}]}},
        {"sessionId": "s", "projectHash": "h", "messages": [{"type": "user", "content": "Hi"}]},
        [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Yes."}]}],
        [user("<task>Hi</task><environment_details></environment_details>"), assistant("Yes.")],
        [{"ts": 1, "type": "say", "say": "text", "text": "Hi"}],
        {"sessionId": "s", "history": [{"message": user("Hi"), "contextItems": []}]},
        {"role": "user", "message": {"content": "Hi"}},
        "\n# aider chat started at 2026-01-01\n\n#### Hi\n\n{\n",
        "SQLite format 3\0",
    ],
)
def test_another_agents_file_is_refused_with_the_advice_to_record(tmp_path, content):
    (tmp_path / "log").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match="prefixbench record"):
        read_log(tmp_path / "log")


def test_the_cases_that_were_misread(samples):
    def calls(name):
        log = read_log(next((samples.parent / "cases").glob(f"{name}.json*")))
        assert not log.left_out
        assert len({call.conversation for call in log.calls}) == 1
        return log.calls

    sizes = {"messages-api-tools": 3, "responses-api": 4, "claude-two-calls-in-a-row": 2, "prefilled-assistant": 3}
    sizes |= {"lone-surrogate": 6, "pretty-printed": 6}
    assert {name: len(calls(name)) for name in sizes} == sizes
    assert "cch=" in text_of(calls("messages-api")[0].request.messages[0])
    assert [call.reply.prompt_tokens for call in calls("codex-usage-before-items")] == [100, 150, 200]
    assert request_tokens(calls("hermes-system-prompt")[0].request) == pytest.approx(1000, rel=0.05)


def test_a_pi_session_holds_what_pi_sent(samples):
    def summary(call):
        return [text_of(message) for message in call.request.messages], call.request.tools, counts(call)

    session, sent = (read_log(samples / path).calls for path in ("pi/session.jsonl", "agent-traffic/pi-chat.jsonl"))
    assert list(map(summary, session)) == list(map(summary, sent))
