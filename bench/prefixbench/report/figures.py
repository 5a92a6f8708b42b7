"""The figures, for the HTML report and for notebooks."""

from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prefixbench.analysis.summary import timed
from prefixbench.report.content import Report

# Paul Tol's muted scheme, which colour-blind readers can tell apart.
PALETTE = ("#332288", "#CC6677", "#117733", "#88CCEE", "#DDCC77", "#AA4499", "#44AA99", "#882255", "#999933")
MARKERS = "osD^v<>PX*"
MOST_LINES = 12
STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
}


def _colours(report: Report) -> dict[str, str]:
    strategies = list(dict.fromkeys(row["strategy"] for row in report.rows))
    key = "strategy" if len(strategies) > 1 else "arm"
    names = list(dict.fromkeys(row[key] for row in report.rows))
    return {row["arm"]: PALETTE[names.index(row[key]) % len(PALETTE)] for row in report.rows}


def overview(report: Report) -> Figure | None:
    rows = [row for row in report.rows if row["status"] == "ok"]
    panels = [("uncached_per_conversation", "Uncached tokens per conversation", "{:,.0f}")]
    panels += [("wait_s", "Wait per conversation (s)", "{:.3g}")]
    panels = [panel for panel in panels if rows and all(row[panel[0]] is not None for row in rows)]
    if not panels:
        return None
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(rows)))
    colours = _colours(report)
    axes: Axes
    for axes, (field, title, spec) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        bars = axes.barh([r["arm"] for r in rows], [r[field] for r in rows], color=[colours[r["arm"]] for r in rows])
        axes.bar_label(bars, fmt=spec, padding=3)
        axes.set(title=title, ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.15)
    return figure


def ttft_by_turn(report: Report) -> Figure | None:
    if not report.run or len(report.rows) > MOST_LINES:
        return None
    requests = timed(report.run.requests)
    turns = requests[(requests.kind == "turn") & requests.ttft_s.notna()]
    if turns.empty:
        return None
    figure = Figure(figsize=(9, 3.4))
    axes, colours = figure.subplots(), _colours(report)
    for number, row in enumerate(row for row in report.rows if row["status"] == "ok"):
        means = turns[turns.arm == row["arm"]].groupby("turn").ttft_s.mean().astype(float)
        axes.plot(means, color=colours[row["arm"]], marker=MARKERS[number % len(MARKERS)], ms=4, label=row["arm"])
    axes.set(title="Mean TTFT by turn", xlabel="Turn", ylabel="TTFT (s)", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    if axes.lines:
        figure.legend(loc="outside right upper")
    return figure


FIGURES: dict[str, Callable[[Report], Figure | None]] = {"overview": overview, "ttft-by-turn": ttft_by_turn}


def draw(report: Report) -> dict[str, Figure]:
    """The figures that this report has data for."""
    with matplotlib.rc_context(STYLE):
        return {name: figure for name, make in FIGURES.items() if (figure := make(report))}
