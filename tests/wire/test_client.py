import asyncio
import itertools
from random import Random

import pytest

from fake_server import DONE, event
from prefixbench.wire.client import Client
from prefixbench.wire.stream import Stream

ROLE = event({"role": "assistant", "content": ""})
TOKEN = event({"content": "a"})
FINISH = event({}, "length")
USAGE = event(usage={"prompt_tokens": 9, "completion_tokens": 2})
CALL = {"index": 0, "id": "c1", "function": {"name": "grep", "arguments": '{"a"'}}


def read(*pieces):
    """Piece n arrives at second n."""
    stream = Stream()
    stream.sent_at = 0
    for second, piece in enumerate(pieces):
        stream.feed(piece, second)
    return stream.finish(len(pieces))


@pytest.mark.parametrize(
    "first",
    [
        TOKEN,
        event({"reasoning": "a"}),
        event({"reasoning_content": "a"}),
        event({"tool_calls": [CALL]}),
        event({"role": "assistant"}, timings={"predicted_n": 1}),
        b'data: {"choices": [{"delta": {}, "token_ids": [5]}]}\n\n',
        b'data: {"choices": [{"delta": {}, "logprobs": {"content": [{"token": "<"}]}}]}\n\n',
    ],
)
def test_ttft_ends_at_the_first_generated_token(first):
    progress = event({"role": "assistant"}, prompt_progress={"processed": 5})
    reply = read(b": keepalive 1/9\n\n", ROLE, progress, first, TOKEN, FINISH, USAGE, DONE)
    assert (reply.first_chunk_s, reply.ttft_s, reply.error) == (1, 3, None)


def test_a_single_held_token_is_timed_by_the_finish_but_several_are_unknown():
    assert read(ROLE, FINISH, event(usage={"completion_tokens": 1}), DONE).ttft_s == 1
    assert read(ROLE, FINISH, USAGE, DONE).ttft_s is None


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([TOKEN, b'data: {"error": {"message": "no room"}}\n\n', DONE], "no room"),
        ([TOKEN, b'error: {"message": "no room"}\n\n'], "no room"),
        ([b'data: {"object": "error", "message": "aborted"}\n\n', USAGE, DONE], "aborted"),
        ([TOKEN], "cut"),
        ([TOKEN, DONE], "cut"),
        ([TOKEN, FINISH], "cut"),
        ([TOKEN, event({}, "abort"), USAGE, DONE], "abort"),
        ([TOKEN, b"data: [1]\n\n", FINISH, DONE], "not a chat chunk"),
    ],
)
def test_http_200_is_not_success(pieces, cause):
    assert cause in read(*pieces).error


@pytest.mark.parametrize(
    ("usage", "cached"),
    [
        ({}, None),
        ({"prompt_tokens_details": None}, None),
        ({"prompt_tokens_details": {"cached_tokens": 0}}, 0),
        ({"cached_tokens": 4}, 4),
        ({"prompt_cache_hit_tokens": 5}, 5),
    ],
)
def test_unknown_is_not_zero(usage, cached):
    assert read(TOKEN, FINISH, event(usage={"prompt_tokens": 9, **usage}), DONE).cached_tokens == cached


@pytest.mark.parametrize("seed", range(20))
def test_any_split_of_the_bytes_gives_the_same_message(seed):
    rest = event({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]})
    text = 'data:{"choices": [{"delta": {"content": "größe"}}]}\r\n\r\n'.encode()
    data = ROLE + text + event({"tool_calls": [CALL]}) + rest + FINISH + USAGE + DONE.strip()
    cuts = [0, *sorted(Random(seed).sample(range(len(data)), 40)), len(data)]
    reply = read(*(data[start:end] for start, end in itertools.pairwise(cuts)))
    assert (reply.error, reply.prompt_tokens, reply.message["content"]) == (None, 9, "größe")
    assert reply.message["tool_calls"][0]["function"] == {"name": "grep", "arguments": '{"a": 1}'}


def chat(url, timeout_s=30, key=None):
    async def once():
        client = Client(url, timeout_s, key)
        reply = await client.chat({"messages": []})
        await client.close()
        return reply

    return asyncio.run(once())


def test_ttft_over_http_includes_the_wait_after_the_role_chunk(fake):
    reply = chat(fake(script=lambda *_: [ROLE, 0.2, TOKEN, 0.1, FINISH, DONE]).url)
    assert 0.2 <= reply.ttft_s <= reply.total_s
    assert reply.total_s >= 0.3


def test_keepalives_do_not_hide_a_hung_stream(fake):
    reply = chat(fake(script=lambda *_: [ROLE, *[b": ping\n\n", 0.05] * 1000]).url, timeout_s=0.3)
    assert reply.server_lost
    assert "server.timeout_s" in reply.error


def test_an_echoed_key_is_hidden(fake):
    assert chat(fake(key="right").url, key="s3cret").error == "HTTP 401: bad key: Bearer ***"
