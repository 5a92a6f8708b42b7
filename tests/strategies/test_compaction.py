import asyncio

import pandas as pd
import pytest

from fake_server import DONE, event
from helpers import ENGINES, by_arm, run, server_settings
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.messages import text_of, tool_call, tool_result, user
from prefixbench.report.content import run_report
from prefixbench.strategies.compaction import SUMMARY_END
from prefixbench.strategies.handoff import LAST_LINE, laid_out, rejection
from prefixbench.workloads import Recall
from prefixbench.workloads.file_agent import TOOLS

NOTE = laid_out("Ship it.", "None.", "- OPEN: all", "The key is k-77.", "Test.")


def said(text, finish="stop", **fields):
    return Reply({"role": "assistant", "content": text, **fields}, finish)


class Agent:
    """Makes tool calls under a strategy, with a model that gives `replies` to side requests."""

    def __init__(self, *replies, name="warm_compaction", context=8000, **options):
        self.strategy = make_strategy(name, tail_tokens=200, threshold=0.95, **options)
        self.replies, self.asked, self.notes = list(replies), [], []
        self.host = Host(context, self.ask, note=lambda *event: self.notes.append(event[1:3]))
        self.history = [{"role": "system", "content": "Be brief."}, user("Fix the build.")]

    async def ask(self, request, kind):
        self.asked.append(request)
        reply = self.replies.pop(0)
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def step(self, count=1, compact=False):
        for _ in range(count):
            if compact:
                self.strategy.compact_next()
            sent = asyncio.run(self.strategy.prepare(Request(list(self.history), TOOLS), self.host))
            call = {**tool_call(f"c{len(self.history)}", "grep", {}), "reasoning_content": "hm"}
            self.strategy.observe(sent, Reply(call, "tool_calls"))
            self.history += [call, tool_result(f"c{len(self.history)}", f"found {len(self.history)} " * 40)]
        return sent


def test_the_warm_request_is_the_last_one_with_more_at_its_end():
    agent = Agent(said(f"<think>x</think>{NOTE}"))
    last = agent.step(6)
    after = agent.step(compact=True)
    *prefix, call, result, instruction = agent.asked[0].messages
    assert (prefix, agent.asked[0].tools, result) == (last.messages, TOOLS, agent.history[-3])
    assert ("reasoning_content" in call, instruction["role"]) == (False, "user")
    assert agent.notes == [("warm", None)]
    assert [message["role"] for message in after.messages] == [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
        "tool",
    ]
    assert NOTE in after.messages[2]["content"]
    assert after.messages[3:] == [user("Fix the build."), *agent.history[-4:-2]]
    assert agent.step().messages[:6] == after.messages


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (said(NOTE, "length"), "finish_not_stop"),
        (said(NOTE, "tool_calls", tool_calls=[{}]), "tool_call"),
        (said(NOTE, refusal=True), "refusal"),
        (said("<think>x</think> "), "content_required"),
        (said(NOTE + "é" * 12_000), "byte_bound"),
        (said(NOTE + SUMMARY_END), "carrier_marker"),
        (said(NOTE.replace("## Key facts", "Facts")), "heading_missing"),
        (said(NOTE + "\n## Goal\nAgain."), "heading_repeated"),
        (said("\n".join(NOTE.split("\n")[2:] + NOTE.split("\n")[:2])), "heading_order"),
        (said("Sure!\n" + NOTE), "heading_preamble"),
        (said(NOTE.replace("Ship it.", "")), "section_empty"),
    ],
)
def test_output_checks(reply, reason):
    assert rejection(reply) == f"gate:{reason}"


def test_the_fallback_chain_ends_in_a_fixed_note_that_quotes_the_last_summary():
    agent = Agent(said("no"), said(f"{NOTE}\n{LAST_LINE}"), Reply(error="down"), said(NOTE), context=40_000)
    agent.strategy.tail_tokens = 600
    for _ in range(2):
        agent.step(9)
        after = agent.step(compact=True)
    assert agent.notes == [("fallback", "gate:heading_missing"), ("fixed", "provider_error, then gate:no_end")]
    assert (len(agent.asked[1].messages), agent.asked[1].tools) == (2, ())
    assert "> The key is k-77." in after.messages[2]["content"]


@pytest.mark.parametrize("reason", ["no_capture", "history_changed", "capacity"])
def test_when_no_warm_request_is_possible(reason):
    agent = Agent(said(f"{NOTE}\n{LAST_LINE}"), context=1300 if reason == "capacity" else 8000)
    agent.step(6)
    if reason == "no_capture":
        agent.strategy = make_strategy("warm_compaction", tail_tokens=200)
    if reason == "history_changed":
        agent.history[3] = {**agent.history[3], "content": "edited"}
    agent.step(compact=True)
    assert agent.notes == [("fallback", reason)]


def test_a_cancelled_attempt_leaves_the_history_as_it_was():
    agent = Agent(asyncio.CancelledError())
    agent.step(6)
    with pytest.raises(asyncio.CancelledError):
        agent.step(compact=True)
    assert agent.step().messages == agent.history[:-2]
    assert agent.notes == [("cancelled", None)]


def test_nothing_happens_while_all_fits_the_tail():
    agent = Agent()
    assert agent.step(2, compact=True).messages == agent.history[:-2]
    assert agent.notes == []


def test_the_cold_rival_keeps_the_start_and_sends_one_message_without_tools():
    agent = Agent(said("Short."), name="cold_compaction", tail_messages=2)
    agent.step(8)
    after = agent.step(compact=True)
    assert (len(agent.asked[0].messages), agent.asked[0].tools) == (1, ())
    assert "[output removed]" in agent.asked[0].messages[0]["content"]
    assert after.messages[1:4] == agent.history[1:4]
    assert after.messages[0]["content"] != "Be brief."


def test_lcm_escalates_and_archives():
    agent = Agent(said("long " * 5000), said("long " * 5000), name="lcm_compaction", tail_messages=2)
    agent.step(8)
    agent.step(compact=True)
    assert agent.notes == [("truncated", "not_shorter")]
    assert any(text_of(agent.history[3]) in original for original in agent.host.archive.values())


def test_recall_plants_each_fact_once():
    for conversation in Recall(conversations=5).build():
        texts = [text_of(turn.inputs[0]) for turn in conversation.turns]
        for fact in conversation.facts:
            (text,) = (text for text in texts if fact.answer in text)
            assert (text.index(fact.answer) > len(text) / 3) == (fact.kind == "mid-message")


@pytest.mark.parametrize("engine", ENGINES[:3])
def test_only_the_warm_request_hits_the_cache(engine, tmp_path):
    result = run(tmp_path, "compaction", server=server_settings(engine, context=8192))
    rows = by_arm(result)
    assert rows.summary_cache_pct["warm_compaction"] >= 90
    assert rows.summary_cache_pct[["warm_bypassed", "cold_compaction", "lcm_compaction"]].max() < 10
    if engine == "llamacpp":
        assert rows.summary_cache_pct["warm_wrong_slot"] < 10
    else:
        assert rows.status["warm_wrong_slot"] == "skipped"
    assert set(result.events.path) == {"scripted"}
    assert set(result.requests.output_tokens[result.requests.kind == "summary"]) == {150}
    assert pd.isna(rows.facts_in_prompt_pct["warm_compaction"])
    assert run_report(result).tables[0].rows[1][-3].startswith("≥")


def test_a_model_that_cannot_summarise_is_never_shown_as_a_warm_success(tmp_path):
    config = {"server": {"model": "weightless"}, "workload": {"kind": "recall"}, "strategies": ["warm_compaction"]}
    assert set(run(tmp_path, config, workload__conversations=1).events.path) == {"fixed"}


def test_facts_are_asked_after_timing_and_scored_against_the_prompt(tmp_path, fake):
    (conversation,) = Recall(conversations=1).build()

    def reader(body, _):
        *earlier, last = map(text_of, body["messages"])
        for fact in conversation.facts:
            if last.startswith(fact.question):
                known = any(fact.answer in text for text in earlier)
                return [event({"content": f" {fact.answer.upper()}." if known else "No idea."}, "stop"), DONE]
        return None

    config = {"workload": {"kind": "recall", "conversations": 1}, "strategies": ["correct", "sliding_window"]}
    result = run(tmp_path, config, server__url=fake(script=reader).url, ask_facts=True)
    rows = by_arm(result)
    assert rows.facts_answered_pct.equals(rows.facts_in_prompt_pct)
    assert rows.facts_answered_pct["sliding_window"] < rows.facts_answered_pct["correct"] == 100
    assert (list(rows.requests), int((result.requests.kind == "probe").sum())) == ([16, 16], 18)
