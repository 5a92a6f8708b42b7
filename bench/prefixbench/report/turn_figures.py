"""Figures that follow conversations turn by turn."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.conversations import timed
from prefixbench.analysis.stats import LEAST_UNITS, t_quantile
from prefixbench.report.content import Report
from prefixbench.report.phrases import listed
from prefixbench.report.style import (
    MARKERS,
    PART_COLOURS,
    Drawing,
    Look,
    colour,
    first_of,
    legend,
    looks,
    panels,
    short,
)
from prefixbench.results.ledger_lines import PARTS

MOST_PANELS = 12
MOST_LINES = 12
MOST_GROUPS = 4
MOST_MARKS = 200


def _by_group(
    report: Report, title: str, column: str, unit: str, draw: Callable[[Axes, pd.DataFrame, Look], None]
) -> Drawing | None:
    """Draws a panel for each point of the sweep, with a line for each strategy. `column` is what the lines show."""
    arms = [arm for arm in report.rows if arm.is_ok and arm.turns]
    if not report.run or not arms:
        return None
    has_strategies = len({arm.label for arm in arms}) > 1
    groups: dict[str, list[ArmSummary]] = {}
    for arm in arms:
        groups.setdefault(arm.group if has_strategies else "", []).append(arm)
    shown = {group: own[:MOST_LINES] for group, own in list(groups.items())[:MOST_GROUPS]}
    title += first_of(sum(map(len, shown.values())), len(arms), "arms")
    figure, grid = panels(title, len(shown), 2, 2.6)
    requests, styles = timed(report.run.requests), looks(report.rows)
    turns = dict(iter(requests[requests.kind == "turn"].groupby("arm")))
    peaks = []
    for axes, (group, own) in zip(grid, shown.items(), strict=True):
        for arm in own:
            draw(axes, turns[arm.arm], styles[arm.arm])
            peak = turns[arm.arm][column].astype(float).max()
            peaks.append(f"{arm.arm} {peak:,.0f}" if peak >= 100 else f"{arm.arm} {peak:.3g}")
        axes.set(title=short(group), xlabel="Turn", ylabel=unit, ylim=(0, None))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    legend(figure)
    return Drawing(figure, f"A line for each arm. The most in any one turn: {listed(peaks, MOST_LINES)}.")


def ttft_by_turn(report: Report) -> Drawing | None:
    def draw(axes: Axes, turns: pd.DataFrame, style: Look) -> None:
        times = turns.ttft_s.astype(float).groupby(turns.turn.astype(int)).agg(["mean", "sem", "count"])
        axes.plot(times["mean"], ms=3.5, lw=1.2, markevery=1 + len(times) // 40, **style)
        if len(report.rows) == 1:  # the band needs scipy, which a run of one arm must not load
            return
        margin = times["sem"] * [t_quantile(n - 1) if n >= LEAST_UNITS else 0 for n in times["count"]]
        limits = axes.dataLim.frozen()  # a wide band must not flatten the lines
        axes.fill_between(
            times.index, times["mean"] - margin, times["mean"] + margin, color=style["color"], alpha=0.1, lw=0
        )
        axes.dataLim = limits

    if all(row.times.mean_ttft_s is None for row in report.rows):
        return None
    band = ", with its 95% interval" if len(report.rows) > 1 else ""
    title = f"Mean time to first token by turn{band}"
    if not all(case.has_real_times for case in report.cases):
        title += "\nThe times of a weightless model say nothing of a real one"
    return _by_group(report, title, "ttft_s", "TTFT (s)", draw)


def context_size(report: Report) -> Drawing | None:
    if not report.run or all(row.tokens.prompt_tokens is None for row in report.rows):
        return None
    cuts = report.run.events[report.run.events.freed_tokens > 0]

    def draw(axes: Axes, turns: pd.DataFrame, style: Look) -> None:
        first = turns.iloc[0]
        own = turns[(turns.conversation == first.conversation) & (turns.repeat == first["repeat"])]
        axes.plot(
            own.turn.astype(int), own.prompt_tokens.astype(float), ms=3, lw=1.2, markevery=1 + len(own) // 40, **style
        )
        marked = own.merge(cuts, on=["arm", "repeat", "conversation", "turn"])
        if len(marked):
            where = marked.turn.astype(int), marked.prompt_tokens.astype(float)
            axes.plot(*where, ls="", marker="o", ms=9, fillstyle="none", color="black", label="compaction or eviction")

    return _by_group(report, "Prompt size in the first conversation", "prompt_tokens", "Tokens", draw)


def cache_map(report: Report) -> Drawing | None:
    entries = report.run.entries if report.run else {}
    arms = [row.arm for row in report.rows if row.is_ok and row.arm in entries]
    if not arms:
        return None
    title = "Each request of the first conversation, token by token" + first_of(MOST_PANELS, len(arms), "arms")
    figure, grid = panels(title, min(len(arms), MOST_PANELS), 3, 1.7 if len(arms) > 3 else 2.4)
    # In a prompt, what the server lost comes before what the client changed, and new text last.
    order = ["cached_tokens", *reversed(list(PARTS)[2:]), "new_tokens"]
    shares = []
    for axes, arm in zip(grid, arms, strict=False):
        first = next(entry for entry in entries[arm] if entry.kind != "side")
        own = [e for e in entries[arm] if (e.conversation, e.repeat) == (first.conversation, first.repeat)][:MOST_MARKS]
        if all(entry.cached_tokens is not None for entry in own):
            cached, prompt = sum(entry.cached_tokens or 0 for entry in own), sum(entry.prompt_tokens for entry in own)
            shares.append(f"{arm} {cached:,} of {prompt:,}")
        left, edges = np.zeros(len(own)), np.arange(len(own) + 1) - 0.5
        for part in order:
            sizes = np.array([getattr(entry, part) or 0 for entry in own])
            if sizes.any():
                paint, name = PART_COLOURS[part], PARTS[part]
                axes.stairs(
                    left + sizes, edges, baseline=left, orientation="horizontal", fill=True, color=paint, label=name
                )
                left = left + sizes
        axes.set(ylim=(len(own) - 0.5, -0.5), xlim=(0, None))
        axes.set_title(short(arm, 44), fontsize=8)
        axes.locator_params(axis="y", integer=True, nbins=4, min_n_ticks=1)
        axes.locator_params(axis="x", nbins=4)
    figure.supylabel("Request", fontsize=9)
    for axes in grid[-3:]:
        axes.set_xlabel("Token position")
    legend(figure, below=True)
    cached_tokens = listed(shares, MOST_PANELS) if shares else "unknown"
    return Drawing(figure, f"A bar for each request, split by where its tokens went. Cached tokens: {cached_tokens}.")


def placement(report: Report) -> Drawing | None:
    if not report.run:
        return None
    requests, arms = timed(report.run.requests), report.run.meta["arms"]
    place = "replica" if requests.replica.nunique() > 1 else "slot"
    known = requests[requests[place].notna() & (requests.repeat == 0)]
    frames = dict(iter(known.groupby("arm")))
    names = [name for name, arm in arms.items() if name in frames and (arm["load"]["competing"] or place == "replica")]
    if known[place].nunique() < 2 or not names:
        return None
    title = f"Each request's {place}. A shape is a conversation; a hollow one lost its prefix"
    figure, grid = panels(title + first_of(8, len(names), "arms"), min(len(names), 8), 2, 1.5, sharey=True)
    losses = []
    for axes, name in zip(grid, names, strict=False):
        own = frames[name].sort_values("number").head(MOST_MARKS)
        lost = [
            e.number for e in report.run.entries.get(name, ()) if not e.repeat and e.lost_tokens + e.unexplained_tokens
        ]
        losses.append(f"{name} {own.number.isin(lost).sum()} of {len(own)}")
        for number, (_, marks) in enumerate(own.groupby("conversation", sort=False)):
            paint, marker = colour(number), MARKERS[number % len(MARKERS)]
            faces = ["none" if missed else paint for missed in marks.number.isin(lost)]
            axes.scatter(marks.number.astype(int), marks[place].astype(int), 24, faces, marker=marker, edgecolors=paint)
        axes.set(xlabel="Request", ylabel=place.capitalize(), ylim=(-0.5, known[place].max() + 0.5))
        axes.set_title(short(name, 60), fontsize=8)
        axes.locator_params(integer=True)
    return Drawing(figure, f"Requests that lost their prefix: {listed(losses, MOST_PANELS)}.")
