"""Paired ratios, with intervals that hold for all of a report's comparisons together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

LEAST_UNITS = 3
ERROR_RATE = 0.05
LEAST_RATIO = 1e-9  # stands for 0, which has no logarithm


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True)
class Ratio:
    """An arm's mean divided by its baseline's, over the same units."""

    value: float
    log_error: float | None  # the standard error of its logarithm; None with too few units
    degrees: int  # of freedom, in that error
    is_unanimous: bool  # every unit lies on the same side of the baseline
    drift: float  # a factor by which the machine alone may have changed it
    residuals: tuple[float, ...]  # each unit's share of the arm, less its share of the baseline

    @property
    def p_value(self) -> float:
        """The chance of a ratio this far from 1, between arms that do not differ."""
        from scipy.special import stdtr  # loaded late: see t_quantile

        beyond_drift = abs(math.log(max(self.value, LEAST_RATIO))) - math.log(self.drift)
        if self.log_error is None or beyond_drift <= 0:
            return 1.0
        if self.log_error == 0:
            return 0.0
        return float(2 * stdtr(self.degrees, -beyond_drift / self.log_error))

    def interval(self, error_rate: float = ERROR_RATE) -> Interval | None:
        if self.log_error is None:
            return None
        factor = self.drift * math.exp(min(50, t_quantile(self.degrees, error_rate) * self.log_error))
        return Interval(self.value / factor, self.value * factor)


def t_quantile(degrees: int, error_rate: float = ERROR_RATE) -> float:
    """Gives the factor for a two-sided interval."""
    # A run of one arm must never get here: with scipy loaded, it would miss its targets in `make perf`.
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - error_rate / 2))


def paired_ratio(values: "pd.Series[float]", baseline: "pd.Series[float]", drift: float = 1.0) -> Ratio | None:
    """Gives None unless both have the same units, all known.

    The error comes from how each unit's share of the arm differs from its share of the baseline. So conversations
    of unlike size add no noise, and neither does a change of the machine's speed that both arms met.
    """
    gaps = values - baseline
    if gaps.empty or gaps.isna().any() or baseline.mean() <= 0:
        return None
    residuals = values / values.mean() - baseline / baseline.mean() if values.mean() > 0 else 0 * gaps
    log_error = float(residuals.std()) / math.sqrt(len(gaps)) if len(gaps) >= LEAST_UNITS else None
    is_unanimous = bool((gaps > 0).all() or (gaps < 0).all())
    value = float(values.mean() / baseline.mean())
    return Ratio(value, log_error, len(gaps) - 1, is_unanimous, drift, tuple(residuals))


def with_pooled_error(ratios: Sequence[Ratio]) -> list[Ratio]:
    """Gives arms that took turns with one baseline a common error, if they are about equally noisy.

    A few units say little of one arm's noise. All arms together say much more, so real differences show sooner.
    """
    from scipy.special import chdtrc

    if len(ratios) < 2 or ratios[0].log_error is None:
        return list(ratios)
    table = np.array([np.zeros(len(ratios[0].residuals)), *(ratio.residuals for ratio in ratios)])
    arms, units = table.shape
    # What all arms met in a unit is no noise. The rest is each arm's own.
    variances = (table - table.mean(axis=0)).var(axis=1, ddof=1)
    if variances.min() <= 0:
        return list(ratios)
    unlikeness = (units - 1) * (arms * np.log(variances.mean()) - np.log(variances).sum())
    correction = 1 + (arms + 1) / (3 * arms * (units - 1))
    if chdtrc(arms - 1, unlikeness / correction) < ERROR_RATE:  # Bartlett's test
        return list(ratios)
    common_error, degrees = math.sqrt(2 * variances.sum() / (arms - 1) / units), (arms - 1) * (units - 1)
    # With few units, that test can miss one noisy arm. So no arm gets less error than it showed by itself.
    return [replace(each, log_error=max(common_error, each.log_error or 0), degrees=degrees) for each in ratios]


def joint_intervals(ratios: Sequence[Ratio | None]) -> list[Interval | None]:
    """Gives intervals, of at least 95% each, by Holm's method.

    Among any number of arms that do not differ, the chance that even one interval excludes 1 is at most 5%.
    """
    testable = {index: ratio for index, ratio in enumerate(ratios) if ratio and ratio.log_error is not None}
    intervals: list[Interval | None] = [None] * len(ratios)
    left = len(testable)
    for index, ratio in sorted(testable.items(), key=lambda item: item[1].p_value):
        error_rate = ERROR_RATE / left
        intervals[index] = ratio.interval(error_rate)
        if ratio.p_value < error_rate:  # once one is not clear, all the rest are judged as strictly as it was
            left -= 1
    return intervals
