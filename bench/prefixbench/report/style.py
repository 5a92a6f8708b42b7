"""Gives all figures the same colours, type and layout."""

import colorsys
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.core.errors import printable
from prefixbench.report.page import Picture

# Middle tones, which show on a light page and on a dark one. The markers differ too, for colour-blind readers.
PALETTE = ("#4477CC", "#EE6677", "#228833", "#CCAA22", "#AA3399", "#33BBEE", "#EE7733", "#44AA99", "#9977EE", "#996644")
BASELINE_GREY = "#808088"
GOLDEN_TURN = 0.382  # hues this far apart never repeat
# A figure is an image of its own, which the page's colours do not reach.
DARK_MODE_CSS = """
@media (prefers-color-scheme: dark) {
  svg { fill: #e6e6ec }
  [style*="fill: #ffffff"] { fill: #17171c !important }
  [style*="fill: #dddddd"] { fill: #44444e !important }
  [style*="stroke: #dddddd"] { stroke: #44444e !important }
  [style*="stroke: #000000"] { stroke: #e6e6ec !important }
}
"""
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
HEADROOM = 1.08  # an axis from 0 ends this far past its largest value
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


@dataclass(frozen=True)
class Drawing:
    figure: Figure
    description: str  # what it shows, for a reader who cannot see it


def picture_of(drawing: Drawing) -> Picture:
    """Gives the figure as an SVG that follows the reader's dark mode. Call it under `STYLE`."""
    buffer = io.BytesIO()
    drawing.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    svg = buffer.getvalue().replace(b"</style>", f"{DARK_MODE_CSS}</style>".encode(), 1)
    return Picture(svg, f"{drawing.figure.get_suptitle()}. {drawing.description}")


def colour(number: int) -> str:
    """Gives another colour for each number."""
    if number < len(PALETTE):
        return PALETTE[number]
    hue, brightness = number * GOLDEN_TURN % 1, (0.9, 0.65)[number % 2]
    return to_hex(colorsys.hsv_to_rgb(hue, 0.55, brightness))


class Look(TypedDict):
    """How one strategy is drawn, under matplotlib's names."""

    color: str
    marker: str
    label: str


def looks_by_name(names: Iterable[str]) -> dict[str, Look]:
    found = {}
    for number, name in enumerate(dict.fromkeys(names)):
        own_colour = colour(number - 1) if number else BASELINE_GREY
        found[name] = Look(color=own_colour, marker=MARKERS[number % len(MARKERS)], label=short(name))
    return found


def looks(arms: Sequence[ArmSummary]) -> dict[str, Look]:
    """Gives each arm the look of its strategy. With one strategy, the arms themselves differ."""
    by_strategy = len({arm.label for arm in arms}) > 1 or len(arms) == 1
    names = {arm.arm: arm.label if by_strategy else arm.group for arm in arms}
    found = looks_by_name(names.values())
    return {arm: found[name] for arm, name in names.items()}


def short(name: str, most_chars: int = 46) -> str:
    """Cuts the middle out of a long name. A control character would make the SVG unreadable."""
    if len(name) > most_chars:
        half = most_chars // 2
        name = f"{name[:half]}…{name[1 - half :]}"
    return printable(name)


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
    """Adds a legend with one entry for each name, over all panels."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        own_handles, labels = axes.get_legend_handles_labels()
        handles |= dict(zip(labels, own_handles, strict=True))
    if handles:
        place: Any = "outside lower center" if below else "outside right center"
        figure.legend(
            handles.values(), handles, loc=place, ncols=len(handles) if below else 1 + len(handles) // 16, fontsize=8
        )
