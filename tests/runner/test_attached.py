"""Runs against servers that are not ours, with the faults that such servers have."""

import json

import pandas as pd
import pytest

from fake_server import DONE, event, is_turn
from helpers import by_arm, run
from prefixbench import RunError, UserError
from prefixbench.report.content import run_report

CONFIG = {"workload": {"turns": 3}, "strategies": ["correct", "dynamic_system"]}


def attach(tmp_path, server, name="run", **overrides):
    return run(tmp_path / name, CONFIG, server__url=server.url, **overrides)


@pytest.mark.parametrize(("salt", "cold"), [(True, "salt"), (False, "nonce")])
def test_arms_are_isolated_and_nothing_is_flushed(tmp_path, fake, salt, cold):
    server = fake(salt=salt)
    first, again = (by_arm(attach(tmp_path, server, name)) for name in ("first", "again"))
    assert set(first.cold) == {cold}
    assert list(first.uncached_tokens) == pytest.approx(list(again.uncached_tokens), abs=32)
    assert set(server.paths) == {"/v1/models"}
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


def test_a_prompt_cut_to_the_context_is_a_failed_request(tmp_path, fake):
    result = attach(tmp_path, fake(cut_to=1800), workload__result_tokens=300, workload__turns=6)
    assert "cut the prompt" in by_arm(result).error["correct"]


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
