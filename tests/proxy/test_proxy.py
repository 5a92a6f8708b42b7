"""Strategies on the traffic of the official clients, with real llama.cpp reading every prompt."""

import json
import re

import pytest

from helpers import eventually, launched
from live_proxy import AGENT_OF_API, proxied
from prefixbench.core.archive import RECOVERY
from prefixbench.core.writer import Writer
from prefixbench.misses.explanation import explain
from prefixbench.strategies import handoff
from scripted_model import Answer, ScriptedModel, tool_names

each_api = pytest.mark.parametrize("api", AGENT_OF_API)
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
DETAIL = "the vault opens on a rainy day"
LONG_RESULT = "\n".join([Writer(1).prose(350), DETAIL, Writer(2).prose(350)]).replace(". ", ".\n")


@pytest.fixture(scope="module")
def llamacpp(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("server") / "log", model="weightless", context=4096) as (server, _):
        yield server.url


def read_then_recover(body):
    text = json.dumps(body)
    if "Thanks" in text:
        return Answer("Welcome.")
    if DETAIL in text:
        return Answer("Found it.")
    if key := re.search(r'key \\"(\w+)', text):
        return Answer("Fetching. ", RECOVERY, {"key": key[1]})
    return Answer("Reading.", "read", {"path": "notes.txt"})


@each_api
@streamed_or_not
def test_the_proxy_answers_a_recovery_call_and_the_agent_sees_one_reply(llamacpp, api, stream, tmp_path):
    log = tmp_path / "log"
    with ScriptedModel(llamacpp, read_then_recover) as model, proxied(model.url, "tokenpilot", out=log) as proxy:
        agent = AGENT_OF_API[api](proxy.root, stream)
        agent.say("When does the vault open?")
        agent.give(LONG_RESULT)
        assert (agent.text, agent.calls) == ("Fetching. Found it.", [])
        reported_tokens = agent.prompt_tokens
        agent.say("Thanks")
        direct = AGENT_OF_API[api](model.url, stream)
        direct.say("When does the vault open?")
        direct.give(LONG_RESULT)
    assert RECOVERY not in json.dumps(agent.history)
    kinds = [(outcome.kind, outcome.conversation, outcome.fault) for outcome in proxy.outcomes]
    assert kinds == [("turn", 1, None), ("turn", 1, None), ("recovery", 1, None), ("turn", 1, None)]
    assert [DETAIL in json.dumps(body) for body in model.bodies[:4]] == [False, False, True, True]
    assert tool_names(model.bodies[0]) == ["read", RECOVERY]
    # The agent hears the size of its own request, with the added tool: neither the shortened one nor the sum of two.
    assert proxy.outcomes[1].reply.prompt_tokens < 0.8 * direct.prompt_tokens
    assert reported_tokens == pytest.approx(direct.prompt_tokens, rel=0.25)
    assert proxy.outcomes[1].saved_tokens > 0 > sum(outcome.saved_tokens for outcome in proxy.outcomes)
    line = json.loads(log.read_text().splitlines()[1])
    assert (DETAIL in json.dumps(line["client_request"]), DETAIL in json.dumps(line["request"])) == (True, False)
    assert "s3cret" not in log.read_text()


@each_api
@streamed_or_not
def test_a_recovery_beside_the_agents_own_call_is_hidden_and_answered_in_the_next_turn(llamacpp, api, stream):
    answers = iter([Answer("Both.", RECOVERY, {"key": "none"}, (("read", {"path": "a"}),)), Answer("Done.")])
    with ScriptedModel(llamacpp, lambda _: next(answers)) as model, proxied(model.url, "tokenpilot") as proxy:
        agent = AGENT_OF_API[api](proxy.root, stream)
        agent.say("Look.")
        assert [name for _, name in agent.calls] == ["read"]
        agent.give("text")
    assert "nothing is archived" in json.dumps(model.bodies[1])


@each_api
def test_a_model_that_only_ever_recovers_still_ends_its_reply(llamacpp, api):
    with (
        ScriptedModel(llamacpp, lambda _: Answer("a", RECOVERY, {"key": "none"})) as model,
        proxied(model.url, "tokenpilot") as proxy,
    ):
        agent = AGENT_OF_API[api](proxy.root, stream=True)
        agent.say("Look.")
    assert (agent.text, agent.calls, tool_names(model.bodies[-1])) == ("a" * 6, [], ["read"])


@each_api
@streamed_or_not
def test_a_window_on_real_replies_shortens_the_prompt_but_not_the_agents_count(llamacpp, api, stream):
    with proxied(llamacpp, {"sliding_window": {"messages": 1}}) as proxy:
        agent, sizes = AGENT_OF_API[api](proxy.root, stream), []
        for number in range(4):
            agent.say(Writer(number).prose(80))
            sizes.append(agent.prompt_tokens)
    assert [(each.conversation, each.changed) for each in proxy.outcomes] == [(1, False), *[(1, True)] * 3]
    assert proxy.outcomes[-1].reply.prompt_tokens < sizes[-1] - 100
    assert sizes == sorted(sizes)


@each_api
def test_a_summary_is_written_on_the_cached_prompt_and_explain_reads_the_log(llamacpp, api, tmp_path):
    def script(body):
        if "handoff note" in json.dumps(body):
            return Answer(handoff.laid_out(*["noted"] * 5))
        return Answer("Reading.", "read", {"path": f"file{len(model.bodies)}"})

    log = tmp_path / "log"
    strategy = {"warm_compaction": {"threshold": 0.2}}  # of the context that the server tells
    with ScriptedModel(llamacpp, script) as model, proxied(model.url, strategy, out=log) as proxy:
        agent = AGENT_OF_API[api](proxy.root, stream=True)
        agent.say("Read everything.")
        for number in range(4):
            agent.give(Writer(number).prose(230))
    assert [(note.kind, note.path) for note in proxy.notes] == [("compaction", "warm")]
    (summary,) = (outcome.reply for outcome in proxy.outcomes if outcome.kind == "summary")
    assert summary.cached_tokens > 0.4 * summary.prompt_tokens
    assert "noted" in json.dumps(model.bodies[-1])
    assert {outcome.fault for outcome in proxy.outcomes} == {None}
    rows = explain(log).requests
    assert [row["kind"] for row in rows] == ["turn"] * 4 + ["side", "turn"]
    assert [row["cause"] == "append" for row in rows] == [False, True, True, True, False, False]


@each_api
def test_prewarming_runs_in_the_pause_and_generates_two_tokens(llamacpp, api):
    with proxied(llamacpp, {"sliding_window+prewarm": {"messages": 3}}) as proxy:
        agent = AGENT_OF_API[api](proxy.root, stream=True)
        for number in range(3):
            agent.say(Writer(number).prose(80))
        eventually(lambda: proxy.outcomes[-1].kind == "prewarm" and proxy.outcomes[-1].turn == 2)
        warmed = proxy.outcomes[-1]
        agent.say("Go on.")
        eventually(lambda: proxy.outcomes[-1].turn == 3)
    turn = [outcome for outcome in proxy.outcomes if outcome.kind == "turn"][-1]
    assert (warmed.background, warmed.reply.output_tokens, warmed.reply.error) == (True, 2, None)
    assert turn.reply.cached_tokens >= warmed.reply.prompt_tokens - 8


@each_api
def test_repair_keeps_the_cache_under_a_clock_and_its_estimate_is_near_the_servers_count(llamacpp, api):
    def uncached_tokens(strategy, seed):
        with proxied(llamacpp, strategy) as proxy:
            agent = AGENT_OF_API[api](proxy.root, stream=True)
            for minute in range(3):
                agent.system = f"Time: 1{seed}:0{minute}\n{Writer(f'{api} {seed}').prose(400)}"
                agent.say(f"Step {minute}")
        replies = [outcome.reply for outcome in proxy.outcomes[1:]]
        return sum(reply.prompt_tokens - reply.cached_tokens for reply in replies), proxy.outcomes

    broken, _ = uncached_tokens("correct", seed=1)
    repaired, outcomes = uncached_tokens("repair", seed=2)
    assert repaired < broken / 4
    assert sum(outcome.saved_tokens for outcome in outcomes) == pytest.approx(broken - repaired, rel=0.25)
