"""Replies of all three APIs become the same chat-form Reply."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_server import DONE, event
from prefixbench.wire.apis import APIS, api_at
from prefixbench.wire.client import Client, count_from_timings
from prefixbench.wire.stream import Stream
from scripted_model import STREAMS, WHOLES, Answer, named_events

USAGES = {
    "chat": {"prompt_tokens": 30, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 16}},
    "responses": {"input_tokens": 30, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 16}},
    "messages": {
        "input_tokens": 4,
        "cache_read_input_tokens": 16,
        "cache_creation_input_tokens": 10,
        "output_tokens": 5,
    },
}
CALL = {"id": "call_00000001_0000", "type": "function", "function": {"name": "grep", "arguments": '{"a": 1}'}}
MESSAGE = {"role": "assistant", "content": "größe", "tool_calls": [CALL]}
WHOLE = {
    "chat": {"choices": [{"message": {**MESSAGE, "reasoning": "hm"}, "finish_reason": "tool_calls"}]},
    "responses": {
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"type": "message", "content": [{"type": "output_text", "text": "größe"}]},
            {"type": "function_call", "id": "fc_1", "call_id": "call_00000001_0000", **CALL["function"]},
        ],
    },
    "messages": {
        "stop_reason": "tool_use",
        "content": [
            {"type": "thinking", "thinking": "hm", "signature": ""},
            {"type": "text", "text": "größe"},
            {"type": "tool_use", "id": "call_00000001_0000", "name": "grep", "input": {"a": 1}},
        ],
    },
}


def events_of(api):
    return STREAMS[api](WHOLES[api](Answer("größe", "grep", {"a": 1}), USAGES[api], 1))


def read(api, pieces):
    """Piece n arrives at second n."""
    stream = Stream(api)
    stream.sent_at = 0
    for second, piece in enumerate(pieces):
        stream.feed(piece, second)
    return stream.finish(len(pieces))


def counts(reply):
    return reply.prompt_tokens, reply.cached_tokens, reply.output_tokens


@pytest.mark.parametrize(("api", "first_token"), [("chat", 0), ("responses", 3), ("messages", 2)])
def test_a_stream_gives_the_message_counts_and_ttft(api, first_token):
    reply = read(api, events_of(api))
    assert (reply.message, reply.finish_reason, reply.error) == (MESSAGE, "tool_calls", None)
    assert (counts(reply), reply.ttft_s) == ((30, 16, 5), first_token)


@pytest.mark.parametrize("api", APIS)
def test_a_whole_reply_gives_the_same_without_a_ttft(api):
    stream = Stream(api)
    stream.feed_whole(json.dumps({**WHOLE[api], "usage": USAGES[api]}).encode())
    reply = stream.finish(0)
    assert (reply.message, reply.finish_reason) == ({**MESSAGE, "reasoning_content": "hm"}, "tool_calls")
    assert (counts(reply), reply.ttft_s, reply.error) == ((30, 16, 5), None, None)


@pytest.mark.parametrize("api", APIS)
def test_a_cut_stream_and_an_error_event_are_failures(api):
    assert "cut" in read(api, events_of(api)[:-2]).error
    assert "no room" in read(api, [*named_events({"type": "error", "message": "no room"}), *events_of(api)]).error


def test_streamed_reasoning_is_the_first_token_and_outlives_a_cut():
    thinking = {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "hm"}}
    streams = {
        "messages": named_events({"type": "ping"}, thinking),
        "responses": named_events(
            {"type": "response.created"}, {"type": "response.reasoning_text.delta", "delta": "hm"}
        ),
    }
    for api, pieces in streams.items():
        reply = read(api, pieces)
        assert (reply.ttft_s, reply.message["reasoning_content"]) == (1, "hm")


def test_a_response_that_reached_its_limit_is_normal_and_a_failed_one_is_not():
    limit = {"incomplete_details": {"reason": "max_output_tokens"}}
    reply = read("responses", named_events({"type": "response.incomplete", "response": limit}))
    assert (reply.finish_reason, reply.error) == ("length", None)
    failed = {"type": "response.failed", "response": {"error": {"message": "no room"}}}
    assert "no room" in read("responses", named_events(failed)).error


def test_messages_without_a_cache_count_leave_it_unknown():
    whole = WHOLES["messages"](Answer("a"), {"input_tokens": 9, "output_tokens": 1}, 1)
    reply = read("messages", STREAMS["messages"](whole))
    assert counts(reply) == (9, None, 1)


def test_content_may_be_a_list_of_parts_or_hold_half_a_surrogate_pair():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "a"}, "b"]
    reply = read("chat", [event({"content": parts}), event({"content": "\ud83d"}, "stop"), DONE])
    assert (reply.message["content"], reply.message["reasoning_content"], reply.error) == ("ab?", "hm", None)
    assert "not a chat chunk" in read("chat", [event({"content": [{"image": 1}]}, "stop"), DONE]).error


def chat(fake, **fields):
    async def once():
        client = Client(fake(script=lambda *_: [event({"content": "a"}, "stop", **fields), DONE]).url, 30)
        reply = await client.chat({"messages": []})
        await client.close()
        return reply

    return asyncio.run(once())


@pytest.mark.parametrize("twelve", ["12", 12.0, "12.0"])
def test_a_whole_number_is_read_however_it_is_spelled(fake, twelve):
    reply = chat(fake, usage={"prompt_tokens": twelve, "cached_tokens": twelve, "completion_tokens": twelve})
    assert (repr(counts(reply)), reply.error) == ("(12, 12, 12)", None)
    reply = chat(fake, timings={"cache_n": twelve, "prompt_n": twelve, "predicted_n": twelve, "prompt_ms": twelve})
    count_from_timings(reply)
    assert (repr(counts(reply)), reply.extras["timings"]["prompt_ms"]) == ("(24, 12, 12)", 12)


@pytest.mark.parametrize("bad", [-1, 1.5, "many", "nan", True, [3], 10**30])
def test_any_other_count_fails_the_request_and_is_named(fake, bad):
    reply = chat(fake, usage={"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": bad}})
    assert reply.cached_tokens is None
    assert "cached_tokens is " in reply.error
    assert "timings.cache_n is " in chat(fake, timings={"cache_n": bad}).error


def test_an_api_is_known_by_its_path():
    paths = ["/openai/v1/chat/completions/", "/responses", "/v1/messages", "/v1/messages/count_tokens", "/completions"]
    assert list(map(api_at, paths)) == ["chat", "responses", "messages", None, None]


def replaced(value, choose, junk):
    """A copy in which one part, found by `choose`, is `junk`."""
    keys = list(value) if isinstance(value, dict) else list(range(len(value))) if isinstance(value, list) else []
    key = choose([None, *keys, *keys])
    if key is None:
        return junk
    copy = value.copy()
    copy[key] = replaced(value[key], choose, junk)
    return copy


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(list(APIS)), st.sampled_from([None, -1, 1.5, "x", [], [1], {}, {"a": 1}]), st.randoms())
def test_no_misshapen_event_raises_or_leaves_a_wrong_type(api, junk, random):
    events = [json.loads(piece.partition(b"data:")[2]) for piece in events_of(api) if piece != DONE]
    number = random.randrange(len(events))
    events[number] = replaced(events[number], random.choice, junk)
    reply = read(api, [f"data: {json.dumps(each)}\n\n".encode() for each in events])
    assert all(count is None or (type(count) is int and count >= 0) for count in counts(reply))
    assert isinstance(reply.message["content"], str)
