"""Figures with one mark for each arm."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.report.content import Report
from prefixbench.report.measure import Measure
from prefixbench.report.style import PART_COLOURS, first_of, legend, looks, looks_by_name, panels, short
from prefixbench.results.ledger_lines import PARTS

MOST_CURVE_PANELS = 4


def _finished(report: Report) -> list[ArmSummary]:
    return [row for row in report.rows if row.is_ok]


def _known(rows: list[ArmSummary]) -> list[Measure]:
    return [measure for measure in Measure if any(measure.mean(row) is not None for row in rows)]


def _margins(rows: list[ArmSummary], measure: Measure) -> Any:
    """Gives how far each arm's interval reaches below and above its value. One too wide to draw is cut."""
    margins = np.zeros((2, len(rows)))
    largest = max(measure.mean(row) or 0 for row in rows)
    for index, row in enumerate(rows):
        change = measure.change(row)
        if change and change.interval and change.baseline_mean:
            margins[0, index] = (change.ratio - change.interval.low) * change.baseline_mean
            margins[1, index] = min(largest, (change.interval.high - change.ratio) * change.baseline_mean)
    return margins


def _values(rows: list[ArmSummary], measure: Measure) -> Any:
    return np.array([measure.mean(row) for row in rows], dtype=float)


def overview(report: Report) -> Figure | None:
    rows, styles = _finished(report), looks(report.rows)
    if not (measures := _known(rows)):
        return None
    title = "Each arm, with the 95% interval of its ratio to the baseline"
    figure, grid = panels(title, len(measures), 2, 0.4 + 0.24 * len(rows), sharey=True)
    for axes, measure in zip(grid, measures, strict=True):
        values, margins = _values(rows, measure), _margins(rows, measure)
        colours = [styles[row.arm]["color"] for row in rows]
        axes.barh(range(len(rows)), values, color=colours, xerr=margins, error_kw={"lw": 1})
        for place, (value, end) in enumerate(zip(values, np.nan_to_num(values + margins[1]), strict=True)):
            text = "unknown" if np.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            axes.annotate(text, (end, place), (3, 0), textcoords="offset points", va="center", fontsize=8)
        axes.margins(x=0.14)
        axes.set(xlabel=measure.axis_label, xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    grid[0].set_yticks(range(len(rows)), [short(row.arm) for row in rows])
    return figure


def wait_and_facts(report: Report) -> Figure | None:
    rows, styles = [row for row in _finished(report) if row.retention.facts], looks(report.rows)
    if len(rows) < 2 or not (measures := _known(rows)):
        return None
    measure = measures[0]
    cases = list(dict.fromkeys(row.case for row in rows))
    title = "Best at the top left. A hollow mark is a lower bound, as its summaries are scripted"
    if all(row.retention.facts_in_prompt_pct is not None for row in rows):
        title = "Best at the top left"
    figure, grid = panels(title, len(cases), 3 if len(cases) > 4 else 2, 2.5, sharey=True)
    for axes, case in zip(grid, cases, strict=True):
        for row in (row for row in rows if row.case == case and measure.mean(row) is not None):
            fill = "full" if row.retention.facts_in_prompt_pct is not None else "none"
            x, y = measure.mean(row), row.retention.facts_in_prompt_least_pct
            axes.errorbar(
                x or 0, y or 0, xerr=_margins([row], measure), ls="", ms=7, lw=0.8, fillstyle=fill, **styles[row.arm]
            )
        axes.set(title=case or "", xlabel=measure.axis_label, xlim=(0, None), ylim=(-4, 106))
    grid[0].set_ylabel("Facts kept in the prompt (%)")
    legend(figure)
    return figure


def ledger(report: Report) -> Figure | None:
    if not (rows := [row for row in _finished(report) if row.ledger.new_tokens is not None]):
        return None
    figure, (axes,) = panels("Where the uncached tokens went", 1, 1, 0.8 + 0.24 * len(rows))
    left = np.zeros(len(rows))
    for part, name in list(PARTS.items())[1:]:
        values = np.array([(getattr(row.ledger, part) or 0) / row.conversations for row in rows])
        if values.any():
            axes.barh(range(len(rows)), values, left=left, color=PART_COLOURS[part], label=name)
            left += values
    axes.set_yticks(range(len(rows)), [short(row.arm) for row in rows])
    axes.set(xlabel="Tokens per conversation", ylim=(len(rows) - 0.4, -0.6))
    legend(figure, below=True)
    return figure


def sweep(report: Report) -> Figure | None:
    """Against the swept number that has most values. Each setting of the other keys gets a row of panels."""
    if not report.run:
        return None
    points = {name: arm["point"] for name, arm in report.run.meta["arms"].items()}
    numbers: dict[str, set[float]] = {}
    for key, value in (item for point in points.values() for item in point.items()):
        if type(value) in (int, float):
            numbers.setdefault(key, set()).add(value)
    key = max(numbers, key=lambda key: len(numbers[key]), default="")
    rows = [row for row in _finished(report) if type(points[row.arm].get(key)) in (int, float)]
    if len(numbers.get(key, ())) < 2 or not (measures := _known(rows)):
        return None
    curves: dict[str, dict[str, list[ArmSummary]]] = {}
    one_strategy = len({row.label for row in rows}) == 1
    for row in sorted(rows, key=lambda row: row.point[key]):
        rest = ", ".join(f"{k.rpartition('.')[2]}={v}" for k, v in points[row.arm].items() if k != key)
        panel, curve = ("", rest or row.label) if one_strategy else (rest, row.label)
        curves.setdefault(panel, {}).setdefault(curve, []).append(row)
    names = dict.fromkeys(curve for panel in curves.values() for curve in panel)
    styles = looks_by_name(names) if one_strategy else looks(report.rows)
    shown = list(curves.items())[:MOST_CURVE_PANELS]
    heading = f"The sweep over {key}{first_of(len(shown), len(curves), 'settings')}"
    figure, grid = panels(heading, len(shown) * len(measures), len(measures), 2.6)
    cells = ((panel, measure) for panel in shown for measure in measures)
    for axes, ((title, lines), measure) in zip(grid, cells, strict=True):
        for name, own in lines.items():
            style, margins = styles[name if one_strategy else own[0].arm], _margins(own, measure)
            axes.errorbar(
                [row.point[key] for row in own], _values(own, measure), margins, ms=4, lw=1.3, elinewidth=0.6, **style
            )
        values = sorted(numbers[key])
        if values[0] >= 0 and values[-1] > 10 * values[1]:
            axes.set_xscale("symlog", linthresh=values[0] or values[1])
        axes.set_xticks(values[:: 1 + len(values) // 10], [f"{value:g}" for value in values[:: 1 + len(values) // 10]])
        axes.minorticks_off()
        axes.set(
            title=short(title),
            xlabel=key.rpartition(".")[2],
            ylabel=measure.axis_label.replace(" per ", "\nper "),
            ylim=(0, None),
        )
    legend(figure)
    return figure
