"""Paired comparisons."""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import pandas as pd

LEAST_UNITS = 3
SERIES_DEGREES = 30  # from here, it is within 0.0001
TOO_FEW = "too few to compare"
UNCLEAR = "no clear difference"


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float | None  # the 95% interval
    high: float | None
    units: int

    def verdict(self, less: str = "faster", more: str = "slower") -> str:
        if self.low is None or self.high is None:
            return TOO_FEW
        return less if self.high < 0 else more if self.low > 0 else UNCLEAR


@cache
def t_quantile(degrees: int) -> float:
    """For a two-sided 95% interval."""
    if degrees >= SERIES_DEGREES:  # the Cornish-Fisher series, which spares loading scipy
        z = NormalDist().inv_cdf(0.975)
        return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def paired(values: "pd.Series[float]", baseline: "pd.Series[float]") -> Difference | None:
    """A t-interval for the mean difference. None unless both have the same units, all known."""
    gaps = values - baseline
    if gaps.empty or gaps.isna().any():
        return None
    mean, units = float(gaps.mean()), len(gaps)
    if units < LEAST_UNITS:
        return Difference(mean, None, None, units)
    margin = float(t_quantile(units - 1) * gaps.std() / units**0.5)
    return Difference(mean, mean - margin, mean + margin, units)
