import json
import math

import numpy as np
import pandas as pd
import pytest

import prefixbench
from prefixbench import UserError
from prefixbench.analysis.stats import joint_intervals, paired_ratio, with_pooled_error
from written_runs import written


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
        called += any(not each.low <= 1 <= each.high for each in joint_intervals(with_pooled_error(ratios)))
    assert called <= 300 * 0.07


def test_many_arms_share_their_noise_but_a_noisy_one_keeps_its_own():
    rng, found, recommended = np.random.default_rng(1), 0, 0
    for _ in range(100):
        waits = np.exp(rng.normal(0, 0.05, (4, 10)))
        slower, noisy = waits * [*[1] * 9, 1.2], waits ** [*[1] * 9, 5]
        intervals = []
        for table in (slower, noisy):
            ratios = [paired_ratio(pd.Series(table[:, arm]), pd.Series(table[:, 0])) for arm in range(1, 10)]
            intervals.append(joint_intervals(with_pooled_error(ratios)))
        found += intervals[0][-1].low > 1
        recommended += any(each.high < 1 for each in intervals[1])
    assert found >= 80 and recommended <= 5


@pytest.mark.parametrize(("factor", "verdict"), [(0.8, "no clear difference"), (0.3, "faster")])
def test_arms_that_did_not_take_turns_must_differ_by_more_than_drift(tmp_path, factor, verdict):
    result = written(tmp_path, {"a": [5, 6, 7], "b": [5 * factor, 6 * factor, 7 * factor]}, rounds=1)
    assert result.summary().verdict[1] == verdict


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
    ("change", "said"),
    [
        (lambda meta: meta.pop("arms"), "missing required field `arms`"),
        (lambda meta: meta["arms"]["a"].update(load=3), "Expected `object`, got `int`"),
        (lambda meta: meta.update(format=1, servers=[]), "Expected `object`, got `array`"),
    ],
)
def test_a_missing_or_mistyped_field_of_run_json_is_named(tmp_path, change, said):
    meta = written(tmp_path, {"a": [1]}).meta
    change(meta)
    (tmp_path / "run.json").write_text(json.dumps(meta))
    with pytest.raises(UserError, match=said):
        prefixbench.load(tmp_path)
