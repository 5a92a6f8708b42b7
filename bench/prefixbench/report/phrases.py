"""Small pieces of the report's sentences."""

from collections.abc import Iterable

MOST_NAMES = 4


def factor(ratio: float) -> str:
    """Writes a ratio in the same way in sentences and in tables."""
    if ratio > 99:
        return ">99"
    return f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def listed(names: Iterable[str], most: int = MOST_NAMES) -> str:
    """Joins distinct names with commas and "and". Those past `most` are counted."""
    shown = list(dict.fromkeys(names))
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most} more"]
    if len(shown) == 1:
        return shown[0]
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def percent_down(pct: float) -> str:
    """Writes a share with one decimal, and as 100.0 only if nothing at all is missing."""
    return f"{pct if pct >= 100 else min(pct, 99.9):.1f}"
