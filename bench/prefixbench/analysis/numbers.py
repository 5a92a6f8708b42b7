"""Sums and means in which one unknown value makes the result unknown."""

from typing import Any

import pandas as pd


def number(value: Any) -> Any:
    """Gives a plain Python number, or None for a missing value."""
    if pd.isna(value):
        return None
    return value.item() if hasattr(value, "item") else value


def total(values: "pd.Series[Any]") -> Any:
    return number(values.sum(skipna=False, min_count=1))


def mean(values: "pd.Series[Any]") -> Any:
    return number(values.mean(skipna=False))


def percent(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else 100 * part / whole


def quantile(values: "pd.Series[Any]", share: float) -> Any:
    return None if values.empty or values.isna().any() else number(values.quantile(share))
