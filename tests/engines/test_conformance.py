"""What every engine must do, on the real server. The tests share one server, and the last ones end it."""

import asyncio
import contextlib
import ipaddress
from os.path import commonprefix
from types import SimpleNamespace

import psutil
import pytest

from helpers import ENGINES, by_arm, eventually, gone, launched, run, server_settings
from prefixbench import UserError
from prefixbench.core.messages import tool_call, tool_result, user
from prefixbench.core.requests import Request
from prefixbench.core.writer import Writer
from prefixbench.servers.checks import Checks
from prefixbench.wire.client import Stream
from prefixbench.workloads.file_agent import TOOLS

CONTEXT = 2048


def prompt(seed, tokens=900, ending="Go on.", **options):
    system = {"role": "system", "content": f"{seed} {Writer(seed).prose(tokens)}"}
    return Request([system, user(ending)], **options)


@pytest.fixture(scope="module", params=ENGINES)
def live(request, tmp_path_factory):
    settings = server_settings(request.param, context=CONTEXT, cache_tokens=CONTEXT)
    with launched(tmp_path_factory.mktemp("server") / "log", **settings) as (server, wait):
        checks = Checks(server)
        wait(checks.before_run())

        def send(request):
            reply = wait(server.send(request))
            assert reply.error is None
            return reply

        yield SimpleNamespace(server=server, checks=checks, wait=wait, send=send, name=request.param)


def processes(live):
    return psutil.Process(live.server.process.pid).children(recursive=True)


def test_settings_are_resolved(live):
    resolved = live.server.resolved
    assert (resolved.context, resolved.cache_tokens, resolved.caching) == (CONTEXT, CONTEXT, True)
    assert resolved.version
    assert live.checks.renders_tools


def test_cold_then_warm(live):
    cold, warm = live.send(prompt("a")), live.send(prompt("a"))
    block = live.server.resolved.block_tokens
    assert cold.cached_tokens <= live.checks.unrelated_cached_tokens
    recomputed = live.name != "llama-cpp-python"  # that one keeps the last logits
    assert warm.cached_tokens == (cold.prompt_tokens - recomputed) // block * block
    assert 0 < warm.ttft_s <= warm.total_s


def test_a_fork_reuses_the_common_prefix(live):
    one, other = prompt("b", ending="Left " * 100), prompt("b", ending="Right " * 100)
    block = live.server.resolved.block_tokens
    ids = [live.wait(live.server.tokens(request)) for request in (one, other)]
    assert live.send(one).prompt_tokens == len(ids[0])
    assert live.send(other).cached_tokens == len(commonprefix(ids)) // block * block


def test_reset(live):
    live.send(prompt("c"))
    assert live.wait(live.checks.cold_start()) == ("restart" if live.name == "mlx" else "flush")
    assert live.send(prompt("c")).cached_tokens <= live.checks.unrelated_cached_tokens


def test_eviction(live):
    for seed in "defg":
        live.send(prompt(seed))
    assert live.send(prompt("d")).cached_tokens <= live.checks.unrelated_cached_tokens


def test_tool_history_is_rendered_and_reused(live):
    start = [{"role": "system", "content": "Use tools."}, user("Look.")]
    call = {**tool_call("abc123def", "grep", {"pattern": "größe"}), "content": None}
    first = live.send(Request(start, TOOLS))
    grown = Request([*start, call, tool_result("abc123def", Writer(1).prose(200))], TOOLS)
    second, block = live.send(grown), live.server.resolved.block_tokens
    assert second.prompt_tokens == live.wait(live.server.count_tokens(grown)) > first.prompt_tokens + 200
    assert second.cached_tokens >= (first.prompt_tokens - 1) // block * block


def test_reasoning_is_tokenised_as_it_is_served(live):
    reply = {"role": "assistant", "content": "Yes.", "reasoning_content": Writer(2).prose(50)}
    request = Request([user("Is it so?"), reply, user("Why?")])
    assert live.send(request).prompt_tokens == live.wait(live.server.count_tokens(request))


def test_output_has_the_length_asked_for(live):
    short, long = (live.send(prompt("h", 100, tools=TOOLS, max_tokens=length)) for length in (1, 20))
    assert (long.output_tokens, long.prompt_tokens) == (20, short.prompt_tokens)


def test_a_token_that_the_tool_parser_holds_back_is_seen(live):
    held = '<tool_call>\n{"name": "' + "grep" * 30
    forced = {"vllm": {"structured_outputs": {"choice": [held]}}, "sglang": {"regex": "<tool_call>\n" + " " * 120}}
    if live.name not in forced:
        pytest.skip("it cannot be made to start a tool call")
    body = live.server.body(Request([user("Look.")], TOOLS, 30, fixed_length=False)) | forced[live.name]
    reply = live.wait(live.server.speaker.chat(live.server.client, body))
    assert (reply.error, reply.message["content"]) == (None, "") or reply.message["content"].startswith("<tool")
    assert reply.ttft_s is not None


def test_overflow_is_refused_or_fails(live):
    with pytest.raises(UserError, match="context is 2,048"):
        live.wait(live.checks.require_fit("arm", prompt("i", 2500)))
    if live.name != "mlx":  # it has no limit of its own
        assert live.wait(live.server.send(prompt("i", 2500))).error
        assert live.send(prompt("j")).prompt_tokens > 900


def test_it_listens_on_loopback_alone(live):
    sockets = [c for process in processes(live) for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert sockets
    assert all(ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")).is_loopback for c in sockets)


def test_a_clean_shutdown_leaves_no_process(live):
    before = processes(live)
    live.wait(live.server.restart())
    eventually(lambda: gone(before))


def test_a_death_in_mid_stream_is_a_failed_request(live, monkeypatch):
    victims = processes(live)
    feed = Stream.feed

    def feed_and_kill(stream, data, arrived_at):
        feed(stream, data, arrived_at)
        while stream.token_chunks and victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victims.pop().kill()

    monkeypatch.setattr(Stream, "feed", feed_and_kill)
    reply = live.wait(asyncio.wait_for(live.server.send(prompt("k", 20, max_tokens=1900)), 120))
    assert "cut" in reply.error
    eventually(lambda: not live.server.process.alive)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_whole_run_agrees_with_the_servers_counters(engine, tmp_path):
    config = {"server": server_settings(engine), "strategies": ["correct", "dynamic_system"]}
    result = run(tmp_path, config, sweep={"server.caching": [True, False], "load.concurrency": [1, 2]})
    rows = by_arm(result)
    assert set(rows.status) == {"ok"}
    assert rows.cache_pct["correct caching=true concurrency=1"] > 60
    assert rows.cache_pct[~rows["server.caching"]].max() < 0.5
    serial = result.requests[result.requests.arm == "correct caching=true concurrency=1"]
    assert set(serial.credit_tokens) == {0}  # each scripted reply was left in the cache
    if engine in ("llamacpp", "vllm", "sglang"):
        assert rows.counters_agree.all()
