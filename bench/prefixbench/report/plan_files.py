"""Writes a plan's figure, JSON and config."""

import io
from pathlib import Path

import matplotlib
import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from prefixbench.core.errors import UserError
from prefixbench.core.files import replace_file
from prefixbench.planner.result import Plan
from prefixbench.report.plan_tables import plan_json
from prefixbench.report.style import BASELINE_GREY, PALETTE, STYLE, panels

FIGURE_FILE, JSON_FILE, CONFIG_FILE = "plan.svg", "plan.json", "check-plan.yaml"
CONFIG_HEADING = "# Checks a plan on the real server. Compare each case's cached share with the plan's curve.\n"


def curve_figure(plan: Plan) -> Figure:
    figure, (axes,) = panels("Simulated share of the prompts that is cached", 1, 1, 3)
    for name, curve, colour in (("no change", plan.start_curve, BASELINE_GREY), ("advised", plan.curve, PALETTE[0])):
        if curve:
            agents, shares = [point.agents for point in curve], [point.cached_pct for point in curve]
            axes.plot(agents, shares, marker="o", color=colour, label=name)
    unordered = {point.agents: point.unordered_cached_pct for point in plan.curve if point.unordered_cached_pct}
    if unordered:
        label = "advised, in random order"
        axes.plot(list(unordered), list(unordered.values()), linestyle="--", color=PALETTE[0], label=label)
    axes.axvline(plan.most_agents, color=PALETTE[1], linestyle=":", label=f"most agents: {plan.most_agents:,}")
    axes.set(xlabel="Agents at work", ylim=(0, 100))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter())
    axes.legend(loc="lower left")
    return figure


def write_plan(plan: Plan, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        drawn = io.BytesIO()
        curve_figure(plan).savefig(drawn, format="svg", metadata={"Date": None})
    config = CONFIG_HEADING + yaml.safe_dump(plan.config, sort_keys=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / FIGURE_FILE, drawn.getvalue())
        for name, text in ((JSON_FILE, plan_json(plan)), (CONFIG_FILE, config)):
            replace_file(folder / name, text.encode())
    except OSError as error:
        raise UserError(f"Cannot write the plan into {folder} ({error.strerror}): give another --out.") from None
