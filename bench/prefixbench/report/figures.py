"""The figures, for the page and for notebooks."""

from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from prefixbench.analysis.tables import Run, load
from prefixbench.report import arm_figures, sweep_figure, turn_figures
from prefixbench.report.content import Report, run_report
from prefixbench.report.page import Picture
from prefixbench.report.style import STYLE, Drawing, picture_of

# The first that a run has data for stands under its verdict.
FIGURES = {
    "sweep": sweep_figure.sweep,
    "overview": arm_figures.overview,
    "wait-and-facts": arm_figures.wait_and_facts,
    "ledger": arm_figures.ledger,
    "cache-map": turn_figures.cache_map,
    "ttft-by-turn": turn_figures.ttft_by_turn,
    "context-size": turn_figures.context_size,
    "placement": turn_figures.placement,
}


def _drawings(report: Report) -> Iterator[tuple[str, Drawing]]:
    names = list(FIGURES)
    if len(report.cases) > 1:  # the sweep's figure shows only one of them
        names.sort(key=lambda name: name != "overview")
    for name in names:
        drawing = FIGURES[name](report)
        if drawing is None:
            continue
        if report.is_simulated:  # a figure is often copied without its page
            drawing.figure.suptitle(f"Simulated. {drawing.figure.get_suptitle()}", x=0.005, ha="left")
        yield name, drawing


def figures(run: Run | str | Path) -> dict[str, Figure]:
    """Gives the report's figures that this run has data for, by name."""
    report = run_report(run if isinstance(run, Run) else load(run))
    with matplotlib.rc_context(STYLE):
        return {name: drawing.figure for name, drawing in _drawings(report)}


def pictures_of(report: Report) -> dict[str, Picture]:
    with matplotlib.rc_context(STYLE):
        return {name: picture_of(drawing) for name, drawing in _drawings(report)}
