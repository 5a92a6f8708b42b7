"""A run folder and a `record` log that the first release wrote open whole. Never write these files anew."""

import json
import shutil
from pathlib import Path

import pytest

import prefixbench
from helpers import by_arm, run

STORED = Path(__file__).with_name("format-1")
MEASURED = ["prompt_tokens", "cached_tokens", "uncached_tokens", "wait_s", "new_tokens", "facts_in_prompt_pct"]


def test_a_run_folder_gives_the_numbers_that_it_gave_then():
    stored = prefixbench.load(STORED / "run")
    for then in json.loads((STORED / "summary.json").read_text()):
        now = by_arm(stored).loc[then["arm"]]
        assert list(now[MEASURED]) == pytest.approx([then[field] for field in MEASURED])
        assert now.status == "ok"
    assert len(stored.requests) == len(stored.ledger) == 36
    assert len(stored.metrics) > 0
    assert prefixbench.explain(STORED / "run").findings[0]["cause"] == "volatile_value"


def test_its_report_says_that_older_rules_measured_it(cli):
    result = cli("report", STORED / "run", "--format", "html")
    assert result.returncode == 0
    assert "older rules" in result.stdout


def test_it_is_never_continued_under_the_new_rules(tmp_path):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    with pytest.raises(prefixbench.UserError, match="older rules"):
        run(folder, "smoke", workload__turns=3, repeats=2)


def test_a_record_log_gives_every_request_with_its_counts():
    logged = [json.loads(line)["response"]["usage"] for line in (STORED / "record.jsonl").read_text().splitlines()]
    requests = prefixbench.explain(STORED / "record.jsonl").requests
    assert [each["prompt_tokens"] for each in requests] == [usage["prompt_tokens"] for usage in logged]
    assert [each["cause"] for each in requests] == ["first_request", "volatile_value", "volatile_value"]
