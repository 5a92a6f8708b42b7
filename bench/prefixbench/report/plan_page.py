"""A plan as a page."""

import matplotlib

from prefixbench.planner.result import Plan
from prefixbench.report.page import Page, Section, Statement, glossary, render
from prefixbench.report.phrases import listed
from prefixbench.report.plan_files import curve_figure
from prefixbench.report.plan_tables import curve_table, details, headline, options_table
from prefixbench.report.style import STYLE, Drawing, picture_of

SIMULATED = "Simulated: no server ran. Every number on this page comes from a model of the server."
MOST_DESCRIBED = 12  # points in the alt text


def plan_page(plan: Plan) -> str:
    shares = listed((f"{point.cached_pct:.1f}% at {point.agents:,}" for point in plan.curve), MOST_DESCRIBED)
    with matplotlib.rc_context(STYLE):
        picture = picture_of(Drawing(curve_figure(plan), f"By the number of agents, as advised: {shares}."))
    sections = [
        Section("The server's command line", commands=[plan.command]),
        Section("Agents and the cache", pictures=[picture], tables=[curve_table(plan)]),
        Section("Choices", tables=[options_table(plan)]),
        Section("Notes", notes=plan.notes),
        glossary("Prefix cache", "Uncached tokens", "TTFT", "Strategy"),
    ]
    verdict = Statement(headline(plan), " ".join(details(plan)))
    return render(Page(f"Plan for {plan.model} on {plan.engine}", [verdict], sections, SIMULATED))
