"""Gives all figures the same colours, type and layout."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prefixbench.analysis.arm_summary import ArmSummary

# Paul Tol's muted scheme, which colour-blind readers can tell apart. Past it, the marker differs too.
PALETTE = ("#332288", "#CC6677", "#117733", "#88CCEE", "#DDCC77", "#AA4499", "#44AA99", "#882255", "#999933")
BASELINE_GREY = "#555555"
MARKERS = "osD^v<>PX*h"
# From Okabe and Ito's scheme, so that no part of a ledger looks like a strategy.
PART_COLOURS = {
    "cached_tokens": "#DDDDDD",
    "new_tokens": "#0072B2",
    "resent_client_tokens": "#E69F00",
    "resent_template_tokens": "#F0E442",
    "rounding_tokens": "#56B4E9",
    "lost_tokens": "#D55E00",
    "unexplained_tokens": "#000000",
}
WIDTH_IN = 9
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "font.size": 9,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.titleweight": "bold",
    "figure.titlesize": 10.5,
    "savefig.dpi": 130,
    "svg.fonttype": "none",
    "svg.hashsalt": "prefixbench",
}


class Look(TypedDict):
    """How one strategy is drawn, under matplotlib's names."""

    color: str
    marker: str
    label: str


def looks_by_name(names: Iterable[str]) -> dict[str, Look]:
    found = {}
    for number, name in enumerate(dict.fromkeys(names)):
        colour = PALETTE[(number - 1) % len(PALETTE)] if number else BASELINE_GREY
        found[name] = Look(color=colour, marker=MARKERS[number % len(MARKERS)], label=short(name))
    return found


def looks(arms: Sequence[ArmSummary]) -> dict[str, Look]:
    """Gives each arm the look of its strategy. With one strategy, the arms themselves differ."""
    by_strategy = len({arm.label for arm in arms}) > 1 or len(arms) == 1
    names = {arm.arm: arm.label if by_strategy else arm.group for arm in arms}
    found = looks_by_name(names.values())
    return {arm: found[name] for arm, name in names.items()}


def short(name: str, most_chars: int = 46) -> str:
    return name if len(name) <= most_chars else f"{name[: most_chars // 2]}…{name[-most_chars // 2 + 1 :]}"


def first_of(shown: int, count: int, what: str) -> str:
    return f" (the first {shown} of {count} {what})" if shown < count else ""


def panels(title: str, count: int, columns: int, height_in: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH_IN, 0.6 + height_in * rows))
    figure.suptitle(title, x=0.005, ha="left")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in grid[count:]:
        unused.set_visible(False)
    return figure, grid[:count]


def legend(figure: Figure, below: bool = False) -> None:
    """One entry for each name, over all panels."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    if handles:
        place: Any = "outside lower center" if below else "outside right center"
        figure.legend(
            handles.values(), handles, loc=place, ncols=len(handles) if below else 1 + len(handles) // 16, fontsize=8
        )
