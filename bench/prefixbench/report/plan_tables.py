"""A plan in words and tables."""

import json
from dataclasses import asdict

from prefixbench.core.errors import several
from prefixbench.planner.candidate import COLLAPSE_SHARE
from prefixbench.planner.result import Option, Plan
from prefixbench.report.table import Table, plain, print_table, terminal

NOTHING = "–"


def headline(plan: Plan) -> str:
    holds = ("at least " if plan.is_lower_bound else "") + several(plan.most_agents, "agent")
    return f"Simulated: {plan.memory_gb:g} GB hold {holds} of {plan.model} on {plan.engine}."


def details(plan: Plan) -> list[str]:
    sentences = [f"The cache holds {plan.capacity_tokens:,} tokens, with a context of {plan.context_tokens:,}."]
    advised = [option.name for option in plan.candidates[1:] if option.is_advised]
    if advised:
        start_agents = several(plan.candidates[0].most_agents, "agent")
        sentences.append(f"The advice is: {'; '.join(advised)}. Without it, the server holds {start_agents}.")
    if plan.strategy:
        sentences.append(f"Put `prefixbench proxy --strategy {plan.strategy}` before the server.")
    if plan.agents:
        asked = f"{several(plan.agents, 'agent')} {'fit' if plan.holds_agents else 'do not fit'}"
        least = f"{plan.least_memory_gb:g} GB" if plan.least_memory_gb else "more than any card has"
        sentences.append(f"{asked}. With these settings, the least memory for them is {least}.")
    return sentences


def curve_table(plan: Plan) -> Table:
    header = ["Agents", "Cached", "Uncached tokens\nper conversation"]
    if plan.ttft_error is not None:
        header += ["Mean\nTTFT", "90th\npercentile"]
    rows = []
    for point in plan.curve:
        row = [
            f"{'~' if point.is_scaled else ''}{point.agents:,}",
            f"{point.cached_pct:.1f}%",
            f"{point.uncached_tokens:,}",
        ]
        if plan.ttft_error is not None:
            row += [
                NOTHING if time_s is None else f"{time_s:.3g} s" for time_s in (point.mean_ttft_s, point.p90_ttft_s)
            ]
        rows.append(row)
    caption = f"Reuse has collapsed once agents lose {COLLAPSE_SHARE:.0%} of their prompts to each other."
    if any(point.is_scaled for point in plan.curve):
        caption += " ~: fewer agents on a smaller server stood in for them."
    return Table("With the advised settings", header, rows, caption, text_columns=())


def options_table(plan: Plan) -> Table:
    header = ["Change", "Cache\n(tokens)", "Most\nagents", "Gain", "Cached", "Uncached\ntokens", "Advice"]
    caption = (
        "Each change is made on top of the advised ones above it. Cached and uncached tokens, per conversation, "
        f"are for {several(plan.compared_agents, 'agent')}."
    )
    return Table(
        "What each choice gains", header, list(map(_option_row, plan.candidates)), caption, text_columns=(0, 6)
    )


def _option_row(option: Option) -> list[str]:
    name = f"strategy {option.name}" if option.topic == "strategy" else option.name
    if option.cached_pct is None:
        return [name, f"{option.capacity_tokens:,}", "0", NOTHING, NOTHING, NOTHING, "does not fit"]
    advice = "advised" if option.is_advised else ""
    if option.price:
        advice = f"no: {option.price}"
    gain = f"{option.gained_agents:+,}" if option.gained_agents else NOTHING
    counts = [f"{option.capacity_tokens:,}", f"{option.most_agents:,}", gain]
    return [name, *counts, f"{option.cached_pct:.1f}%", f"{option.uncached_tokens:,}", advice]


def plan_json(plan: Plan) -> str:
    return json.dumps(asdict(plan), indent=2)


def print_plan(plan: Plan, form: str) -> None:
    if form == "json":
        print(plan_json(plan))
        return
    console = terminal()
    console.print(plain(headline(plan), "bold"))
    console.print(plain(" ".join(details(plan))))
    console.print(plain(f"\n{plan.command}\n"), soft_wrap=True)
    print_table(console, curve_table(plan))
    print_table(console, options_table(plan))
    for note in plan.notes:
        console.print(plain(note, "dim"))
