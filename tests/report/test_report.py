import json

import pytest

import prefixbench
from prefixbench.cli.arguments import parser
from prefixbench.core.errors import RunError
from prefixbench.core.messages import user
from prefixbench.report.content import reports, run_report
from prefixbench.report.formats import print_reports
from written_runs import written


def test_verdicts(tmp_path):
    waits = {"base": [5, 6, 7], "quick": [1.7, 2, 2.4], "slow": [9, 10.9, 12.5], "noisy": [2, 9, 6]}
    report = run_report(written(tmp_path / "a", {arm: 3 * own for arm, own in waits.items()}, rounds=9))
    assert [row.comparison.verdict for row in report.rows] == ["baseline", "faster", "slower", "no clear difference"]
    assert report.verdicts == [
        "Use quick. It makes you wait 66% less than with base: 2.03 s against 6.00 s per conversation. "
        "Only appending to the prompt (slow) makes you wait 1.80 times as long as with base. "
        "No clear difference in waiting time: noisy."
    ]


def test_too_few_is_never_no_difference(tmp_path):
    report = run_report(written(tmp_path, {"a": [5, 6], "b": [1, 1]}, cached_tokens=None))
    assert report.rows[1].comparison.verdict == "too few to compare"
    assert report.verdicts[0].endswith("There are too few conversations to compare b: at least 3 are needed.")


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


@pytest.mark.parametrize(
    ("later", "options", "fails", "said"),
    [
        ([5.1, 5.9, 7], {}, False, "no clear difference"),
        ([5, 6, 7], {"cached_tokens": None}, True, "no counts"),
        ([7, 8.1, 9], {}, True, "wait 6 → 8.033"),
        ([5, 6, 7], {"scale": 2}, True, "uncached tokens 120 → 240"),
        ([5, 6, 7], {"hardware": "b"}, True, "unlike hardware"),
        ([5, 6], {}, True, "different work"),
    ],
)
def test_two_runs_are_compared_and_a_regression_fails_the_gate(tmp_path, capsys, later, options, fails, said):
    written(tmp_path / "before", {"a": [5, 6, 7]})
    written(tmp_path / "after", {"a": later}, **options)
    args = parser().parse_args(["report", str(tmp_path / "before"), str(tmp_path / "after"), "--fail-over", "5"])
    if fails:
        with pytest.raises(RunError, match=said):
            args.execute(args)
    else:
        args.execute(args)
        assert said in capsys.readouterr().out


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
    assert "&lt;script&gt;<mark>quince</mark>" in page
    assert "<script" not in page
