"""Figures with one mark for each arm."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import BETTER, WORSE
from prefixbench.report.content import Report
from prefixbench.report.main_table import facts_kept
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import capitalised, listed
from prefixbench.report.style import HEADROOM, PART_COLOURS, WIDTH_IN, Drawing, legend, looks, panels, short
from prefixbench.results.ledger_lines import PARTS

BAR_HEIGHT_IN = 0.24
MOST_DESCRIBED = 12  # arms in an alt text


def margins(rows: list[ArmSummary], measure: Measure) -> Any:
    """Gives how far each arm's interval reaches below and above its value. One too wide to draw is cut."""
    found = np.zeros((2, len(rows)))
    largest = max(measure.mean(row) or 0 for row in rows)
    for index, row in enumerate(rows):
        change = measure.change(row)
        if change and change.interval and change.baseline_mean:
            is_clear = measure.verdict(row) in (*BETTER, *WORSE)
            if is_clear and change.interval.low <= 1 <= change.interval.high:
                continue  # the verdict rests on exact counts that all agree, and not on this interval
            found[0, index] = (change.ratio - change.interval.low) * change.baseline_mean
            found[1, index] = min(largest, (change.interval.high - change.ratio) * change.baseline_mean)
    return found


def means(rows: list[ArmSummary], measure: Measure) -> Any:
    return np.array([measure.mean(row) for row in rows], dtype=float)


def overview(report: Report) -> Drawing | None:
    """Draws a row of panels for each main table, with the measure that decides on the left."""
    groups = []
    for measures, arms in report.arms_by_measures.items():
        finished = [arm for arm in arms if arm.is_ok]
        known = [measure for measure in measures if any(measure.mean(arm) is not None for arm in finished)]
        if known:
            groups.append((known, finished))
    if not groups:
        return None
    heights_in = [0.6 + BAR_HEIGHT_IN * len(arms) for _, arms in groups]
    figure = Figure(figsize=(WIDTH_IN, 0.4 + sum(heights_in)))
    judged = " or ".join(dict.fromkeys(known[0].value for known, _ in groups))
    has_intervals = any(margins(arms, measure).any() for known, arms in groups for measure in known)
    about_lines = ". A line through a bar's end is its 95% interval" if has_intervals else ""
    figure.suptitle(f"{capitalised(judged)}: shorter is better{about_lines}", x=0.005, ha="left")
    rows = figure.add_gridspec(len(groups), 2, height_ratios=heights_in)
    amounts = []
    for row, (known, arms) in enumerate(groups):
        for column, measure in enumerate(known):
            axes = figure.add_subplot(rows[row, column] if len(known) > 1 else rows[row, :])
            _bars(axes, report, arms, measure)
            axes.set_yticks(range(len(arms)), [short(arm.arm) if column == 0 else "" for arm in arms])
        amounts += [f"{arm.arm} {known[0].amount(arm)}" for arm in arms]
    return Drawing(figure, f"Bars, per conversation: {listed(amounts, MOST_DESCRIBED)}.")


def _bars(axes: Axes, report: Report, arms: list[ArmSummary], measure: Measure) -> None:
    values, reach, styles = means(arms, measure), margins(arms, measure), looks(report.rows)
    colours = [styles[arm.arm]["color"] for arm in arms]
    paint: Any = {"color": colours}
    if report.is_simulated:
        paint = {"color": "none", "edgecolor": colours, "hatch": "/////"}
    axes.barh(range(len(arms)), values, xerr=reach, error_kw={"lw": 1}, **paint)
    for place, arm in enumerate(arms):  # in a column: at the end of an interval, a value would seem to be its bound
        text = measure.amount(arm).removesuffix(" tokens")
        axes.text(1, place, text, transform=axes.get_yaxis_transform(), ha="right", va="center", fontsize=8)
        axes.axhline(place, color=PART_COLOURS["cached_tokens"], lw=0.4, xmax=0.86, zorder=0)
    axes.margins(x=0.18)
    axes.set(xlabel=measure.axis_label, xlim=(0, None), ylim=(len(arms) - 0.4, -0.6))


def wait_and_facts(report: Report) -> Drawing | None:
    """Draws a panel for each case, against the measure by which it is judged."""
    shown = []
    for case in report.cases:
        arms = [arm for arm in case.finished if arm.retention.facts and case.measure.mean(arm) is not None]
        if arms:
            shown.append((case, arms))
    all_arms = [arm for _, arms in shown for arm in arms]
    if len(all_arms) < 2:
        return None
    title = "Cost against facts kept: the best is at the top left"
    if any(arm.retention.facts_in_prompt_pct is None for arm in all_arms):
        title += ". A hollow mark may keep more"
    figure, grid = panels(title, len(shown), 3 if len(shown) > 4 else 2, 2.5, sharey=True)
    styles = looks(report.rows)
    for axes, (case, arms) in zip(grid, shown, strict=True):
        for arm in arms:
            fill = "none" if arm.retention.facts_in_prompt_pct is None else "full"
            cost, kept_pct = means([arm], case.measure), [arm.retention.facts_in_prompt_least_pct or 0]
            reach = margins([arm], case.measure)
            axes.errorbar(cost, kept_pct, xerr=reach, ls="", ms=7, lw=0.8, fillstyle=fill, **styles[arm.arm])
        axes.set(title=short(case.name or ""), xlabel=case.measure.axis_label, ylim=(-4, 106))
        axes.set_xlim(0, HEADROOM * axes.dataLim.xmax or None)
    grid[0].set_ylabel("Facts kept in the prompt (%)")
    legend(figure)
    kept = listed((f"{arm.arm} {facts_kept(arm)}" for arm in all_arms), MOST_DESCRIBED)
    return Drawing(figure, f"A mark for each arm. Facts kept: {kept}.")


def ledger(report: Report) -> Drawing | None:
    arms = [arm for arm in report.rows if arm.is_ok and arm.ledger.new_tokens is not None]
    if not arms:
        return None
    figure, (axes,) = panels("Where the uncached tokens went", 1, 1, 0.8 + BAR_HEIGHT_IN * len(arms))
    left = np.zeros(len(arms))
    largest = []
    for part, name in list(PARTS.items())[1:]:
        values = np.array([(getattr(arm.ledger, part) or 0) / arm.conversations for arm in arms])
        if values.any():
            axes.barh(range(len(arms)), values, left=left, color=PART_COLOURS[part], label=name)
            left += values
            largest.append(f"{name}, up to {values.max():,.0f} in {arms[values.argmax()].arm}")
    axes.set_yticks(range(len(arms)), [short(arm.arm) for arm in arms])
    axes.set(xlabel="Tokens per conversation", ylim=(len(arms) - 0.4, -0.6))
    legend(figure, below=True)
    return Drawing(figure, f"Stacked bars of tokens per conversation: {'; '.join(largest)}.")
