import json
import math

import numpy as np
import pandas as pd
import pytest

import prefixbench
from prefixbench import UserError
from prefixbench.analysis.stats import joint_intervals, paired_ratio
from prefixbench.core.messages import user
from prefixbench.report.content import reports, run_report
from prefixbench.report.formats import print_reports
from prefixbench.results.lines import PassResult, Record
from prefixbench.results.store import Store
from prefixbench.runner.description import run_meta
from prefixbench.runner.experiment import load_experiment
from prefixbench.runner.preparation import server_groups

SERVER = {"engine": "llamacpp", "model": "m", "device": None, "rankable": False, "notes": [], "details": {}}
SERVER |= dict.fromkeys(
    "template precision version url command context block_tokens cache_tokens slots caching".split()
)
SERVER |= {"replicas": 1, "needs_checkpoints": False, "has_windows": False}
DEMO_METRICS = {"ttft": 2.0, "ttft_per_iteration": [2.0, 1.0], "total_time": 3.5, "iterations": 2, "cache_hits": 1}
DEMO_METRICS |= {"cache_misses": 1, "prompt_tokens": 1000, "completion_tokens": 9, "cached_tokens": 400}


def written(folder, waits, scale=1, hardware="a", rounds=3, failure=None, **changes):
    """A run with one arm for each key of `waits`, and a two-turn conversation for each wait."""
    experiment = load_experiment({"strategies": [{"correct": {"label": label}} for label in waits]})
    meta = run_meta(experiment, server_groups(experiment, {}), {experiment.config.workload: "script"}, False)
    with Store(folder, 0, meta | {"notes": []}) as store:
        store.describe_server("server-1", SERVER)
        for arm, conversations in waits.items():
            for number, wait_s in enumerate(conversations):
                for turn in (0, 1):
                    fields = {"kind": "turn", "status": "ok", "ttft_s": wait_s / 2, "total_s": wait_s}
                    fields |= {"prompt_tokens": 100 * scale, "cached_tokens": 80 * turn * scale}
                    fields |= changes if number == 0 else {}
                    fields |= {"number": 2 * number + turn, "round": number}
                    store.add(Record(arm=arm, strategy="correct", conversation=f"c{number}", turn=turn, **fields))
            status = "failed" if failure else "ok"
            store.add(
                PassResult(arm=arm, status=status, error=failure, hardware=hardware, sitting=str(folder), rounds=rounds)
            )
    return prefixbench.load(folder)


def test_the_columns_follow_their_definitions(tmp_path):
    row = written(tmp_path, {"a": [1, 2, 6]}).summary(cache_price_ratio=0.25).iloc[0]
    assert (row.prompt_tokens, row.cached_tokens, row.uncached_tokens) == (600, 240, 360)
    assert (row.hit_pct, row.cache_pct, row.billable_tokens, row.save_pct) == (50, 40, 420, 30)
    assert (row.wait_s, row.first_ttft_s, row.worst_stall_s, row.total_s, row.failed) == (3, 1.5, 1.5, 18, 0)


def test_one_unknown_count_makes_the_sum_unknown(tmp_path):
    row = written(tmp_path, {"a": [1, 2, 3]}, cached_tokens=None).summary().iloc[0]
    assert row.prompt_tokens == 600
    assert all(pd.isna(row[field]) for field in ("cached_tokens", "uncached_tokens", "hit_pct", "save_pct"))


def test_lateness_counts_as_wait(tmp_path):
    assert written(tmp_path, {"a": [1]}, late_s=0.5).summary().wait_s[0] == 2


def test_the_interval_is_a_t_interval_of_the_ratios_logarithm():
    ratio = paired_ratio(pd.Series([18.0, 20, 22]), pd.Series([10.0, 10, 10]))
    assert (ratio.value, ratio.interval().high) == (2, pytest.approx(2 * math.exp(4.302653 * 0.1 / 3**0.5)))
    assert paired_ratio(pd.Series([1.0, 2]), pd.Series([1.0, 2, 3])) is None


@pytest.mark.parametrize("arms", [2, 10])
def test_identical_arms_on_a_drifting_machine_are_seldom_called_different(arms):
    rng, called = np.random.default_rng(arms), 0
    for _ in range(300):
        drift = rng.normal(0, 0.05, 5 * arms).cumsum().reshape(5, arms)
        waits = np.exp(rng.permuted(drift, axis=1) + rng.normal(0, 0.05, (5, arms))) * rng.uniform(1, 2, (5, 1))
        ratios = [paired_ratio(pd.Series(waits[:, arm]), pd.Series(waits[:, 0])) for arm in range(1, arms)]
        called += any(not interval.low <= 1 <= interval.high for interval in joint_intervals(ratios))
    assert called <= 300 * 0.07


def test_verdicts(tmp_path):
    waits = {"base": [5, 6, 7], "quick": [1.7, 2, 2.4], "slow": [9, 10.9, 12.5], "noisy": [2, 9, 6]}
    report = run_report(written(tmp_path / "a", waits))
    assert [row.comparison.verdict for row in report.rows] == ["baseline", "faster", "slower", "no clear difference"]
    assert report.verdicts == [
        "Use quick: it waits 2.03 s per conversation, 66% less than base. Worst of all, slow waits 1.80 times as long."
    ]


def test_too_few_is_never_no_difference(tmp_path):
    report = run_report(written(tmp_path, {"a": [5, 6], "b": [1, 1]}, cached_tokens=None))
    assert report.rows[1].comparison.verdict == "too few to compare"
    assert report.verdicts[0].endswith("There are too few conversations to compare b: at least 3 are needed.")


@pytest.mark.parametrize(("factor", "verdict"), [(0.8, "no clear difference"), (0.3, "faster")])
def test_arms_that_did_not_take_turns_must_differ_by_more_than_drift(tmp_path, factor, verdict):
    result = written(tmp_path, {"a": [5, 6, 7], "b": [5 * factor, 6 * factor, 7 * factor]}, rounds=1)
    assert result.summary().verdict[1] == verdict


@pytest.mark.parametrize("name", ["requests.jsonl", "arms.jsonl"])
@pytest.mark.parametrize("change", [lambda lines: lines + lines[-1:], lambda lines: lines[:-1]])
def test_doubled_or_missing_lines_give_no_verdict(tmp_path, name, change):
    written(tmp_path, {"a": [5, 6, 7], "b": [1, 2, 3]})
    (tmp_path / name).write_text("".join(change((tmp_path / name).read_text().splitlines(True))))
    report = run_report(prefixbench.load(tmp_path))
    assert report.rows[0].status == "ok"
    assert report.rows[1].comparison.verdict in ("damaged", "incomplete")
    assert "Not compared: b" in report.verdicts[0]


def test_tables_fit_100_columns_and_cut_no_digit(tmp_path, capsys):
    run = written(tmp_path, {"dynamic_system+stabilize concurrency=16": [100] * 3, "b": [200] * 3}, scale=20_000)
    print_reports([run_report(run)], "table")
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert "12,000,000" in printed
    assert "…" not in printed


@pytest.mark.parametrize(
    ("form", "label", "shown"),
    [
        ("html", "<script>$x_$</script>", "&lt;script&gt;"),
        ("csv", "=1+1", "'=1+1"),
        ("markdown", "a|<b>", r"a\|\<b\>"),
        ("table", "[red]\x1b[2J", "[red]\N{REPLACEMENT CHARACTER}[2J"),
    ],
)
def test_a_label_stays_text(tmp_path, capsys, form, label, shown):
    print_reports([run_report(written(tmp_path, {label: [1, 2, 3]}))], form)
    printed = capsys.readouterr().out
    assert shown in printed
    assert "<script" not in printed


def test_a_damaged_line_and_a_newer_format_are_named(tmp_path):
    written(tmp_path, {"a": [1]})
    with (tmp_path / "requests.jsonl").open("a") as file:
        file.write("oops\n")
    with pytest.raises(UserError, match="line 3"):
        prefixbench.load(tmp_path).summary()
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="upgrade"):
        prefixbench.load(tmp_path)


@pytest.mark.parametrize(
    ("later", "options", "status", "said"),
    [
        ([5.1, 5.9, 7], {}, 0, "no clear difference"),
        ([5, 6, 7], {"cached_tokens": None}, 1, "no counts"),
        ([7, 8.1, 9], {}, 1, "wait 6 → 8.033"),
        ([5, 6, 7], {"scale": 2}, 1, "uncached tokens 120 → 240"),
        ([5, 6, 7], {"hardware": "b"}, 1, "unlike hardware"),
        ([5, 6], {}, 1, "different work"),
    ],
)
def test_two_runs_are_compared_and_a_regression_fails_the_gate(tmp_path, cli, later, options, status, said):
    written(tmp_path / "before", {"a": [5, 6, 7]})
    written(tmp_path / "after", {"a": later}, **options)
    result = cli("report", "before", "after", "--fail-over", 5)
    assert result.returncode == status
    assert said in result.stdout + result.stderr


def test_the_gate_fails_when_the_earlier_arm_failed_or_followed_older_rules(tmp_path):
    later = written(tmp_path / "after", {"a": [5, 6, 7]})
    failed = written(tmp_path / "failed", {"a": [5, 6, 7]}, failure="It broke.")
    older = written(tmp_path / "older", {"a": [5, 6, 7]})
    (older.folder / "run.json").write_text(json.dumps(older.meta | {"format": 1}))
    for earlier, reason in ((failed, "the earlier arm is marked failed"), (older, "measured by older rules")):
        comparison = reports([earlier.folder, later.folder], 0.1)[1].comparison
        assert comparison.regressions(5) == [f"a cannot be compared ({reason})"]


def test_a_users_text_is_left_out_unless_asked_for_and_stays_text(tmp_path, cli):
    def body(secret, *more):
        return {"messages": [{"role": "system", "content": f"<script>{secret}</script> Be brief."}, user("Hi"), *more]}

    lines = [body("plum"), body("quince", {"role": "assistant", "content": "Hello"}, user("More"))]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    config = {"server": {"model": "weightless"}, "workload": {"path": str(tmp_path / "log.jsonl")}}
    folder = prefixbench.simulate(config | {"strategies": ["as_recorded"]}, tmp_path / "run")
    holders = {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file() and b"quince" in f.read_bytes()}
    assert holders == {"text/prompts.jsonl", "text/excerpts.jsonl"}
    assert (folder / "text").stat().st_mode & 0o077 == 0
    page = cli("report", folder, "--format", "html", "--text").stdout
    assert "&lt;script&gt;quince" in page
    assert "<script" not in page


def demo(tmp_path, content, encoding="utf-8"):
    (tmp_path / "result_x.json").write_text(json.dumps(content), encoding)
    return [row.fields() for row in reports([tmp_path], 0.1)[0].rows]


@pytest.mark.parametrize(
    "content",
    [
        {"mode": "correct", "success": True, "metrics": DEMO_METRICS},
        {"mode": "correct", "metrics": f"AgentMetrics({', '.join(f'{k}={v}' for k, v in DEMO_METRICS.items())})"},
        {"correct": {"success": True, "tool_calls": 1, "metrics": DEMO_METRICS}},
    ],
)
def test_each_shape_of_the_demos_results(tmp_path, content):
    (row,) = demo(tmp_path, content, "utf-8-sig")
    assert (row["billable_tokens"], row["hit_pct"], row["mean_ttft_s"], row["status"]) == (640, 50, 1.5, "ok")


def test_a_demo_result_is_never_evaluated(tmp_path):
    with pytest.raises(UserError, match="plain values"):
        demo(tmp_path, {"mode": "x", "metrics": f"AgentMetrics(ttft=open({str(tmp_path / 'ran')!r}, 'w'))"})
    assert not (tmp_path / "ran").exists()


def test_the_demos_shipped_run(samples):
    rows = [row.fields() for row in reports([samples / "demo-results"], 0.1)[0].rows]
    found = {
        row["arm"]: (
            row["prompt_tokens"],
            row["cached_tokens"],
            round(row["cache_pct"], 1),
            round(row["billable_tokens"]),
        )
        for row in rows
    }
    assert found == {
        "correct": (7567, 768, 10.1, 6876),
        "dynamic_system": (7639, 768, 10.1, 6948),
        "shuffled_tools": (7568, 256, 3.4, 7338),
        "dynamic_profile": (7652, 768, 10.0, 6961),
        "sliding_window": (2224, 1510, 67.9, 865),
        "text_format": (7430, 674, 9.1, 6823),
    }
    assert [row["arm"] for row in rows if row["failed"]] == ["sliding_window"]
    assert len(reports([samples / "demo-results/legacy"], 0.1)[0].rows) == 3
