"""A plan as a figure and a page."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from prefixbench.planner.result import Plan
from prefixbench.report.page import Page, Picture, Section, Statement, glossary, render
from prefixbench.report.phrases import listed
from prefixbench.report.plan_tables import curve_table, details, headline, options_table
from prefixbench.report.style import BASELINE_GREY, PALETTE, STYLE, Drawing, panels, picture_of

SIMULATED = "Simulated: no server ran. Every number on this page comes from a model of the server."
MOST_DESCRIBED = 12  # points in the alt text


def curve_figure(plan: Plan) -> Figure:
    figure, (axes,) = panels("Simulated share of the prompts that is cached", 1, 1, 3)
    for name, curve, colour in (("no change", plan.start_curve, BASELINE_GREY), ("advised", plan.curve, PALETTE[0])):
        if curve:
            agents, shares = [point.agents for point in curve], [point.cached_pct for point in curve]
            axes.plot(agents, shares, marker="o", color=colour, label=name)
    unordered = {each.agents: each.unordered_cached_pct for each in plan.curve if each.unordered_cached_pct is not None}
    if unordered:
        label = "advised, in random order"
        axes.plot(list(unordered), list(unordered.values()), linestyle="--", color=PALETTE[0], label=label)
    axes.axvline(plan.most_agents, color=PALETTE[1], linestyle=":", label=f"most agents: {plan.most_agents:,}")
    axes.set(xlabel="Agents at work", ylim=(0, 102))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter())
    axes.legend(loc="lower left")
    return figure


def curve_picture(plan: Plan) -> Picture:
    shares = listed((f"{point.cached_pct:.1f}% at {point.agents:,}" for point in plan.curve), MOST_DESCRIBED)
    with matplotlib.rc_context(STYLE):
        return picture_of(Drawing(curve_figure(plan), f"By the number of agents, as advised: {shares}."))


def plan_page(plan: Plan, picture: Picture) -> str:
    sections = [
        Section("The server's command line", commands=[plan.command]),
        Section("Agents and the cache", pictures=[picture], tables=[curve_table(plan)]),
        Section("Choices", tables=[options_table(plan)]),
        Section("Notes", notes=plan.notes),
        glossary("Prefix cache", "Uncached tokens", "TTFT", "Strategy"),
    ]
    verdict = Statement(headline(plan), " ".join(details(plan)))
    return render(Page(f"Plan for {plan.model} on {plan.engine}", [verdict], sections, SIMULATED))
