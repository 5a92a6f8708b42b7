"""Conversations, losses and gaps as real agents' logs have them."""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_explain import A1, A2, CALL, LOOP, LS, RESULT, RULES, TOOLS_FIRST, U1, U2, U3, S, body, counted, explained

from helpers import simulate, system, write_log
from prefixbench import UserError, explain
from prefixbench.core.alignment import align
from prefixbench.core.causes import Cause
from prefixbench.core.differences import Part, differences
from prefixbench.core.messages import tool_call, tool_result, user
from prefixbench.core.requests import Request
from prefixbench.core.writer import Writer
from prefixbench.models.prompter import Prompter

TITLE = [system("Name this chat in five words."), U1]
HELPER = system(Writer("helper").prose(200))
NOTE = Writer("note").prose(60)


def causes(explanation):
    return [finding["cause"] for finding in explanation.findings]


@pytest.mark.parametrize("session", [{}, {"session_id": "s"}])
def test_title_and_subagent_calls_are_side_requests(tmp_path, session):
    search = [HELPER, U3, tool_call("h1", "ls", {}), tool_result("h1", "Nothing.")]
    quoting = [system("Sum up the chat."), *LOOP[1:], A1, user("Give it a title.")]
    sent = [TITLE, [S, U1], search[:2], search, LOOP, quoting, [*LOOP, A1, U2], [system("Note any facts."), U2]]
    explanation = explained(tmp_path, [body(each, **session) for each in sent])
    assert [row["kind"] == "turn" for row in explanation.requests] == [each[0] is S for each in sent]
    assert (explanation.ledger[0]["conversations"], explanation.findings) == (1, [])


def test_a_fault_inside_a_subagent_is_still_found(tmp_path):
    first, second = ([system(f"At 10:0{minute}. {HELPER['content']}"), U3] for minute in (1, 2))
    sent = [[S, U1], first, [*second, A2, U2], LOOP]
    assert causes(explained(tmp_path, [body(each, session_id="s") for each in sent])) == ["volatile_value"]


def test_few_shot_requests_are_independent(tmp_path):
    explanation = explained(tmp_path, [body([S, U1, A1, user(Writer(n).prose(80))]) for n in range(5)])
    assert (explanation.ledger[0]["conversations"], explanation.findings) == (5, [])


@pytest.mark.parametrize("closing", ["", "\nAnswer the last line."])
def test_a_history_in_one_message_is_one_conversation(tmp_path, closing):
    lines = [Writer(n).prose(60) for n in range(4)]
    sent = [[system(f"At 9:0{n}. {RULES}"), user("\n".join(lines[: n + 1]) + closing)] for n in range(4)]
    explanation = explained(tmp_path, list(map(body, sent)))
    assert (explanation.ledger[0]["conversations"], causes(explanation)) == (1, ["volatile_value"])


@pytest.mark.parametrize(
    ("openings", "found"),
    [
        ([f"At 9:0{n}.\n{RULES}" for n in range(3)], ["volatile_value"]),
        ([f"The user is {name}.\n{RULES}" for name in ("a cook", "an author", "new here")], ["system_changed"]),
        ([f"{RULES}\nAt 9:0{n}." for n in range(3)], []),
        ([f"{RULES}\n{Writer(n).prose(120)}" for n in range(3)], []),
    ],
)
def test_a_prefix_that_conversations_nearly_share(tmp_path, openings, found):
    sent = [body([system(text), question], ()) for text, question in zip(openings, (U1, U2, U3), strict=True)]
    explanation = explained(tmp_path, sent)
    assert causes(explanation) == found
    assert all(2 * 280 < finding["tokens_lost"] < 2 * 380 for finding in explanation.findings)


def test_a_reply_that_comes_back_with_its_keys_sorted(tmp_path):
    written = tool_call("c1", "ls", {"dir": NOTE, "all": True})
    returned = tool_call("c1", "ls", {"all": True, "dir": NOTE})
    first = body([S, U1], response={"choices": [{"message": written}]})
    (finding,) = explained(tmp_path, [first, body([S, U1, returned, RESULT])]).findings
    assert (finding["cause"], finding["tokens_lost"] > 60) == ("formatting", True)
    assert explained(tmp_path, [first, body([S, U1, written, RESULT])]).findings == []


def test_a_changed_image(tmp_path):
    def shown(name):
        return {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name}"}}],
        }

    sent = [[S, shown("AAAA"), A1, U2], [S, shown("BBBB"), A1, U2, A2, U3]]
    (finding,) = explained(tmp_path, list(map(body, sent))).findings
    assert (finding["cause"], "image" in finding["fix"]) == ("history_edited", True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([S, user(NOTE), U1, A1, U2], [S, U1, A1, user(NOTE), U2, A2, U3]),
        ([S, U1, user(NOTE)], [S, U1, A1, U2, user(NOTE)]),
        ([S, user(f"Why?\n{NOTE}")], [S, user("Why?"), A1, user(f"How so?\n{NOTE}")]),
    ],
)
def test_moved_text_is_not_new(tmp_path, before, after):
    (finding,) = explained(tmp_path, [body(before), body(after)]).findings
    assert (finding["cause"], finding["tokens_lost"] > 55) == ("history_moved", True)


def test_a_difference_that_we_do_not_render_is_the_likely_cause_of_a_shortfall(tmp_path):
    sent = [counted([S, U1], 370, 0), counted([S, U1, A1, U2], 470, 100, tool_choice="none")]
    row = explained(tmp_path, sent).requests[1]
    assert (row["cause"], row["likely"], row["resent_client_tokens"]) == ("option_changed", True, 270)
    assert (row["server_cause"], row["unexplained_tokens"]) == (None, 0)


@pytest.mark.parametrize(
    ("option", "losing"), [({"tool_choice": "none"}, {"sglang"}), ({"cache_salt": "b"}, {"sglang", "vllm"})]
)
def test_the_named_server_decides_what_an_option_costs(tmp_path, option, losing):
    log = write_log(tmp_path / "log", [body([S, U1]), body(LOOP, **option)])
    for server in ("llamacpp", "vllm", "sglang"):
        assert causes(explain(log, server=server)) == ["option_changed"] * (server in losing)
    with pytest.raises(UserError, match="did you mean 'vllm'"):
        explain(log, server="vlm")


def test_a_side_request_that_displaces_the_conversation(tmp_path):
    sent = [counted([S, U1], 370, 0), counted(TITLE, 60, 3), counted([S, U1, A1, U2], 470, 3)]
    (finding,) = explained(tmp_path, sent).findings
    assert (finding["cause"], finding["tokens_lost"], "slots" in finding["fix"]) == ("slot_overwritten", 367, True)
    assert causes(explain(tmp_path / "log.jsonl", server="vllm")) == ["unexplained"]


@pytest.mark.parametrize(
    ("model", "server", "named", "unnamed"),
    [
        ("weightless-window", "llamacpp", "--swa-full", "--prefix-cache"),
        ("weightless-recurrent", "llamacpp", "--ctx-checkpoints", "--swa-full"),
        ("weightless-window", "vllm", "--prefix-cache-retention-interval", "--swa-full"),
    ],
)
def test_no_checkpoint_names_the_flag_that_fits(tmp_path, model, server, named, unnamed):
    log = write_log(tmp_path / "log", [counted([S, U1], 370, 0), counted([S, U2], 370, 0)])
    (finding,) = explain(log, model, server=server).findings
    assert (finding["cause"], named in finding["fix"], unnamed in finding["fix"]) == ("no_checkpoint", True, False)


def test_a_template_asks_what_if_with_the_date_of_each_request(tmp_path):
    sent = [
        counted([S, U1], 370, 0, time="2026-03-31T23:58:00Z"),
        counted([S, U1, A1, U2], 470, 370, time="2026-04-01T00:01:00Z"),
    ]
    assert explained(tmp_path, sent).findings == []
    (finding,) = explained(tmp_path, sent, "{{ strftime_now('%d %b') }}" + TOOLS_FIRST).findings
    assert (finding["cause"], finding["before"][:6], finding["after"][:6]) == ("template", "31 Mar", "01 Apr")


def test_templates_may_read_thinking_and_change_lists():
    request = Request([U1, {**CALL, "reasoning_content": "Hm."}], [LS])
    assert Prompter.approximate("<|channel|>{{ messages[1].thinking }}").render(request) == "<|channel|>Hm."
    growing = "{% set all = tools[0].function.parameters.required %}{% set _ = all.append(1) %}{{ all | length }}"
    prompter = Prompter.approximate(growing)
    assert [prompter.render(request), prompter.render(request)] == ["3", "3"]


def test_a_refused_request_is_named_and_fails_the_gate(tmp_path):
    template = "{% if messages | length == 4 %}{{ raise_exception('four') }}{% endif %}" + TOOLS_FIRST
    explanation = explained(tmp_path, [body([S, U1]), body(LOOP), body([*LOOP, A1, U2])], template)
    assert [row["number"] for row in explanation.requests] == [0, 2]
    assert "Request 1" in " ".join(explanation.failures(0))


def test_a_count_that_stays_at_a_limit_is_a_cut_prompt(tmp_path):
    long = [system(Writer("long").prose(1100)), U1]
    explanation = explained(tmp_path, [counted(each, 1024, None) for each in (long, [*long, A1, U2])])
    assert causes(explanation) == ["truncated"]
    assert explanation.failures(0)


def test_a_round_count_is_no_limit_when_reasoning_or_a_larger_prompt_explains_it(tmp_path):
    thought = {**A1, "reasoning_content": Writer("thought").prose(2000)}
    assert explained(tmp_path, [counted([S, U1, thought, U2], 1024, None)]).gaps == []
    digits = [S, user("1234567 " * 600)]
    assert explained(tmp_path, [counted(digits, 1024, None), counted([*digits, A1, U2], 1130, None)]).gaps == []


def test_lines_left_out_fail_the_gate_and_csv_is_inert(tmp_path, cli):
    log = write_log(tmp_path / "log", [body(each, session_id="=1+1") for each in ([S, U1], LOOP)])
    log.write_text(log.read_text() + '\n{"messages": [{"role": \n')
    result = cli("explain", "log", "--fail-under", 0, "--format", "csv")
    assert (result.returncode, "1 line" in result.stderr) == (1, True)
    assert [row["conversation"] for row in csv.DictReader(io.StringIO(result.stdout))] == ["'=1+1"] * 2
    frames = explain(log).frames()
    assert (list(frames.requests.cause), len(frames.findings)) == (["first_request", "append"], 0)


def test_an_arm_that_did_not_finish_fails_the_gate(tmp_path):
    simulate(tmp_path, {"server": {"model": "weightless"}})
    assert explain(tmp_path).failures(99) == []
    (tmp_path / "arms.jsonl").write_text("")
    assert "did not run to its end" in " ".join(explain(tmp_path).failures(99))


def test_json_is_whole_on_an_unbuffered_pipe_that_does_not_block(tmp_path):
    log = write_log(tmp_path / "log", [body([user(f"Count to {n}.")]) for n in range(400)])
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    command = [sys.executable, "-u", "-m", "prefixbench", "explain", log, "--format", "json"]
    with subprocess.Popen(command, stdout=writing), os.fdopen(reading) as pipe:
        os.close(writing)
        assert len(json.load(pipe)["requests"]) == 400


def test_differences_are_typed_and_placed():
    before = Request(LOOP, [LS])
    after = replace(before, messages=[S, U1, CALL, tool_result("c1", "Gone."), A1, U2], tools=[])
    tools, message = differences(before, after, align(before.messages, after.messages))
    assert (tools.cause, tools.part) == (Cause.TOOLS_CHANGED, Part.TOOLS)
    assert (message.cause, message.edit.start, message.undone.messages[:4]) == (Cause.HISTORY_EDITED, 3, LOOP)


MESSAGES = st.lists(st.sampled_from([S, HELPER, U1, A1, U1, A1]), max_size=90)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(MESSAGES, MESSAGES, st.integers(1, 8))
def test_undoing_every_edit_gives_the_earlier_messages(before, after, repeats):
    before, after = before * repeats, after * repeats
    undone = list(after)
    for edit in reversed(align(before, after)):
        undone[edit.start : edit.end] = edit.old
    assert undone == before


@pytest.mark.skipif("PREFIXBENCH_SAMPLES" not in os.environ, reason="needs the sample files")
@pytest.mark.parametrize(
    ("name", "found", "conversations"),
    [
        ("../cases/clock-across-conversations", {"volatile_value": 1950}, 4),
        ("../cases/few-shot", {}, 10),
        ("../cases/subagent-and-title", {"slot_overwritten": 1769}, 1),
        ("../cases/arguments-sorted", {"formatting": 1965}, 1),
        ("../cases/tool-choice-none", {"option_changed": 1120}, 1),
        ("../cases/cache-prompt-false", {"caching_off": 1016}, 1),
        ("../cases/memory-before-history", {"history_edited": 1110}, 1),
        ("../cases/todo-in-system", {"system_changed": 2300}, 1),
        ("agent-traffic/opencode-title-only", {}, 1),
        ("agent-traffic/pi-chat", {}, 1),
        ("agent-traffic/pi-thinking-template", {"template": 3686 + 483}, 1),
    ],
)
def test_sample_logs(name, found, conversations):
    explanation = explain(Path(os.environ["PREFIXBENCH_SAMPLES"]) / f"{name}.jsonl")
    assert {each["cause"]: each["tokens_lost"] for each in explanation.findings} == pytest.approx(found, rel=0.03)
    assert explanation.ledger[0]["conversations"] == conversations
