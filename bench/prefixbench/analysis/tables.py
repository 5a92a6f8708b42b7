"""`prefixbench.load`: a run folder's frames, and its summary."""

from pathlib import Path

import pandas as pd

from prefixbench.analysis.frames import RunFrames
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.analysis.summary import CACHE_PRICE_RATIO, by_arm
from prefixbench.results.files import read_meta


class Run(RunFrames):
    """A run folder. `meta` is its run.json, as a dict."""

    def summary(self, cache_price_ratio: float = CACHE_PRICE_RATIO, prices: tuple[float, ...] = ()) -> pd.DataFrame:
        """Gives a row for each arm, with the fields of `report --format json`. Prices: cached, uncached, output."""
        arms = by_arm(self, cache_price_ratio, Prices(*prices))
        return pd.DataFrame([arm.fields() for arm in arms]).convert_dtypes()


def load(folder: str | Path) -> Run:
    return Run(Path(folder), read_meta(Path(folder)))
