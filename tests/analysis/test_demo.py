import json

import pytest

from prefixbench import UserError
from prefixbench.report.content import reports

DEMO_METRICS = {"ttft": 2.0, "ttft_per_iteration": [2.0, 1.0], "total_time": 3.5, "iterations": 2, "cache_hits": 1}
DEMO_METRICS |= {"cache_misses": 1, "prompt_tokens": 1000, "completion_tokens": 9, "cached_tokens": 400}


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
