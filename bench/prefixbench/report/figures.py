"""The figures, for the HTML report and for notebooks."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from prefixbench.analysis.tables import Run, load
from prefixbench.report import arm_figures, turn_figures
from prefixbench.report.content import Report, run_report
from prefixbench.report.style import STYLE

FIGURES = {
    "wait-and-facts": arm_figures.wait_and_facts,
    "overview": arm_figures.overview,
    "ledger": arm_figures.ledger,
    "cache-map": turn_figures.cache_map,
    "ttft-by-turn": turn_figures.ttft_by_turn,
    "context-size": turn_figures.context_size,
    "placement": turn_figures.placement,
    "sweep": arm_figures.sweep,
}


def draw(report: Report) -> dict[str, Figure]:
    with matplotlib.rc_context(STYLE):
        return {name: figure for name, make in FIGURES.items() if (figure := make(report))}


def figures(run: Run | str | Path) -> dict[str, Figure]:
    """The report's figures that this run has data for, by name."""
    return draw(run_report(run if isinstance(run, Run) else load(run)))


def png(figure: Figure) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    return buffer.getvalue()
