"""Runs against servers that are not ours, with the faults that such servers have."""

import json
import time
from email.utils import formatdate

import pandas as pd
import pytest

from fake_server import DONE, event, is_turn
from helpers import by_arm, run
from prefixbench import RunError, UserError
from prefixbench.report.content import run_report
from prefixbench.runner.experiment import load_experiment
from prefixbench.wire import rate_limits

CONFIG = {"workload": {"turns": 3}, "strategies": ["correct", "dynamic_system"]}


def attach(tmp_path, server, name="run", **overrides):
    return run(tmp_path / name, CONFIG, server__url=server.url, **overrides)


@pytest.mark.parametrize(("salt", "cold"), [(True, "salt"), (False, "nonce")])
def test_arms_are_isolated_and_nothing_is_flushed(tmp_path, fake, salt, cold):
    server = fake(salt=salt)
    first, again = (by_arm(attach(tmp_path, server, name)) for name in ("first", "again"))
    assert set(first.cold) == {cold}
    assert list(first.uncached_tokens) == pytest.approx(list(again.uncached_tokens), abs=32)
    assert set(server.paths) == {"/v1/models", "/"}
    body = server.bodies[-1]
    nonce = body["messages"][0]["content"].split()[0]
    assert (nonce.isdigit() and body["tools"][0]["function"]["description"].startswith(nonce)) != salt


def test_a_server_that_refuses_a_salt_gets_a_nonce(tmp_path, fake):
    server = fake(script=lambda body, _: "cache_salt" in body and (400, [b'{"error": "unknown field"}']))
    assert set(by_arm(attach(tmp_path, server)).cold) == {"nonce"}


def test_no_counts_are_unknown_and_ttft_still_is_measured(tmp_path, fake):
    result = attach(tmp_path, fake(counts="never"))
    row = by_arm(result).loc["correct"]
    assert all(pd.isna(row[field]) for field in ("cached_tokens", "uncached_tokens", "hit_pct", "billable_tokens"))
    assert (row.cold, row.wait_s > 0) == ("unverified", True)
    report = run_report(result)
    assert report.tables[0].rows[0][1] == "unknown"
    assert any("--enable-prompt-tokens-details" in note for note in report.notes)


def test_a_count_that_is_proven_absent_only_on_a_miss_is_zero(tmp_path, fake):
    assert attach(tmp_path, fake(counts="on a hit")).requests.cached_tokens[0] == 0


def test_shuffled_tools_is_refused_where_tools_are_not_rendered(tmp_path, fake):
    with pytest.raises(UserError, match="would measure nothing"):
        attach(tmp_path, fake(tools=False), strategies=["shuffled_tools"])


def test_a_grossly_cut_prompt_stops_the_run_before_it_starts(tmp_path, fake):
    with pytest.raises(UserError, match="longest prompt"):
        attach(tmp_path, fake(cut_to=1500), workload__result_tokens=3000)


def test_a_slightly_cut_prompt_stops_the_run_too(tmp_path, fake):
    with pytest.raises(UserError, match="it kept 1,800 of"):
        attach(tmp_path, fake(cut_to=1800), workload__result_tokens=300, workload__turns=6)


def test_a_cut_that_begins_during_the_run_is_a_failed_request(tmp_path, fake):
    def script(body, _):
        if is_turn(body) and len(body["messages"]) == 2:
            server.cut_to = 1800

    server = fake(script=script)
    result = attach(tmp_path, server, workload__result_tokens=300, workload__turns=6)
    assert "cut the prompt" in by_arm(result).error["correct"]


def refusal(status, message):
    return status, [json.dumps({"error": {"message": message}}).encode()]


def test_a_rate_limit_is_waited_out_off_the_clock_and_counted(tmp_path, fake, monkeypatch):
    monkeypatch.setattr(rate_limits, "FIRST_WAIT_S", 0.01)
    result = attach(tmp_path, fake(script=lambda _, number: number % 2 and refusal(429, "slow down")))
    assert set(by_arm(result).status) == {"ok"}
    assert set(result.requests.rate_limits) == {1}
    assert result.requests.rate_limit_s.min() >= 0.01
    assert "answered 429" in str(list(result.passes.warnings))
    assert not any("tools" in note for note in run_report(result).notes)


def test_a_lasting_rate_limit_is_named(tmp_path, fake):
    server = fake(script=lambda body, _: "tools" in body and refusal(429, "no quota"))
    with pytest.raises(RunError, match=r"rate limit outlasts server\.timeout_s.*no quota"):
        attach(tmp_path, server, server__timeout_s=0.4)


def test_retry_after_holds_seconds_or_a_date():
    assert [rate_limits.asked_wait_s(text) for text in ("7", "0.5", "soon", None)] == [7, 0.5, None, None]
    assert rate_limits.asked_wait_s(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=30)


def test_fields_that_a_server_refuses_are_left_out(tmp_path, fake):
    def script(body, _):
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return "temperature" in body and refusal(400, "Unsupported value: 'temperature' does not support 0.")

    server = fake(script=script)
    assert set(by_arm(attach(tmp_path, server)).status) == {"ok"}
    assert server.bodies[-1]["max_completion_tokens"] == 16


def test_vllm_without_a_tool_parser_is_told_to_call_no_tool(tmp_path, fake):
    def script(body, _):
        wants_calls = "tools" in body and body.get("tool_choice") != "none"
        return wants_calls and refusal(400, '"auto" tool choice requires --enable-auto-tool-choice')

    server = fake(script=script, pages={"/v1/models": b'{"data": [{"id": "m", "owned_by": "vllm"}]}'})
    assert set(by_arm(attach(tmp_path, server, strategies=["correct", "shuffled_tools"])).status) == {"ok"}


def test_a_server_that_refuses_tools_is_not_told_to_raise_its_context(tmp_path, fake):
    with pytest.raises(UserError, match=r"does not support tools\): give it a chat template"):
        attach(tmp_path, fake(script=lambda body, _: "tools" in body and refusal(400, "does not support tools")))


@pytest.mark.parametrize(
    ("form", "thought_tokens", "answered"),
    [("field", 700, {True}), ("tags", 700, {True}), ("opened", 700, {True}), ("tags", 100_000, {None})],
)
def test_a_thinking_model_is_scored_by_its_answer(tmp_path, fake, form, thought_tokens, answered):
    def script(body, _):
        is_done = body["max_tokens"] > thought_tokens
        answer = " ".join(facts) if is_done else ""
        thought = "Hmm. " + " ".join(outdated)
        text = thought + (f"</think>{answer}" if is_done else "")
        delta = {"content": text if form == "opened" else f"<think>{text}"}
        if form == "field":
            delta = {"reasoning_content": thought, "content": answer}
        return [event(delta, "stop" if is_done else "length"), *server.usual_reply(body)[2:]]

    config = {"workload": {"kind": "recall", "conversations": 1, "turns": 6}, "ask_facts": True, "ledger": False}
    planted = load_experiment(config).arms[0].workload.build()[0].facts
    facts, outdated = [fact.answer for fact in planted], [fact.outdated or "" for fact in planted]
    pages = {
        "/v1/models": b'{"data": [{"id": "m", "owned_by": "vllm"}]}',
        "/tokenize": b'{"tokens": [1, 2]}',
        "/detokenize": b'{"prompt": "assistant\\n<think>\\n"}',
    }
    server = fake(script=script, pages=pages if form == "opened" else None)
    run(tmp_path, config, server__url=server.url)
    scores = map(json.loads, (tmp_path / "facts.jsonl").read_text().splitlines())
    assert {score["answered"] for score, fact in zip(scores, planted, strict=True) if fact.question} == answered


def test_a_contaminated_arm_gives_no_numbers(tmp_path, fake):
    row = by_arm(attach(tmp_path, fake(inflate=lambda body: 200 * is_turn(body)))).loc["correct"]
    assert (row.status, pd.isna(row.uncached_tokens), pd.isna(row.wait_s)) == ("failed", True, True)
    assert "contaminated" in row.error


def test_an_arm_with_failures_cannot_win_and_resuming_runs_it_again(tmp_path, fake, cli):
    broken = True

    def script(body, _):
        if broken and "Current time" in str(body) and len(body["messages"]) == 4:
            return [event({"content": "a"}), b'data: {"error": {"message": "out of memory"}}\n\n', DONE]
        return None

    server = fake(script=script)
    arguments = "run", "smoke", "--url", server.url, "--out", "out"
    assert cli(*arguments).returncode == 1
    rows = json.loads(cli("report", "out", "--format", "json").stdout)
    assert [(row["failed"], row["verdict"]) for row in rows] == [(0, "baseline"), (3, "failed")]
    broken = False
    assert cli(*arguments).returncode == 0
    assert len((tmp_path / "out/requests.jsonl").read_text().splitlines()) == 24
    assert "out of memory" in (tmp_path / "out/superseded/requests.jsonl").read_text()


def test_a_hung_stream_ends_its_arm_only(tmp_path, fake):
    def script(body, _):
        return is_turn(body) and len(body["messages"]) == 4 and "Current time" not in str(body) and [600]

    rows = by_arm(attach(tmp_path, fake(script=script), server__timeout_s=2))
    assert list(rows.status) == ["failed", "ok"]
    assert "raise server.timeout_s" in rows.error["correct"]


def test_the_key_comes_from_the_environment_and_reaches_no_file(tmp_path, fake, monkeypatch):
    server = fake(key="k-12345")
    with pytest.raises(UserError, match="PREFIXBENCH_API_KEY"):
        attach(tmp_path, server)
    monkeypatch.setenv("PREFIXBENCH_API_KEY", "k-12345")
    assert set(by_arm(attach(tmp_path, server)).status) == {"ok"}
    assert not any(b"k-12345" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_extra_body_adds_and_removes_fields(tmp_path, fake):
    server = fake()
    attach(tmp_path, server, server__extra_body={"max_tokens": None, "max_completion_tokens": 16})
    assert (server.bodies[-1]["max_completion_tokens"], "max_tokens" in server.bodies[-1]) == (16, False)


def test_launch_settings_are_refused_with_a_url(tmp_path, fake):
    with pytest.raises(UserError, match=r"server\.cache_tokens applies only"):
        attach(tmp_path, fake(), server__cache_tokens=9000)


def test_an_absent_server_is_named(tmp_path, fake):
    server = fake()
    server.close()
    with pytest.raises(RunError, match="Cannot connect"):
        attach(tmp_path, server)
