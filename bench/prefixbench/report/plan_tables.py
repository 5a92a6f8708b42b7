"""A plan in words and tables."""

import json
from dataclasses import asdict

from prefixbench.core.errors import several
from prefixbench.planner.candidate import COLLAPSE_SHARE
from prefixbench.planner.result import Option, Plan
from prefixbench.planner.search import NEEDS_ORDER
from prefixbench.report.table import Table, plain, print_table, terminal

NOTHING = "–"
NOTABLE_GAIN = 1.25


def headline(plan: Plan) -> str:
    holds = ("at least " if plan.is_lower_bound else "") + several(plan.most_agents, "agent")
    memory = f"{plan.replicas} × {plan.memory_gb:g} GB" if plan.replicas > 1 else f"{plan.memory_gb:g} GB"
    is_tuned = plan.agents and not plan.candidates[0].is_advised
    tuned = f"with the best settings for {plan.agents:,}, " if is_tuned else ""
    return f"Simulated: {tuned}{memory} hold {holds} of {plan.model} on {plan.engine}."


def details(plan: Plan) -> list[str]:
    tokens = f"{plan.replicas} × {plan.capacity_tokens:,}" if plan.replicas > 1 else f"{plan.capacity_tokens:,}"
    sentences = [
        f"The cache holds {tokens} tokens, which is {several(plan.whole_conversations, 'whole conversation')}. "
        f"The context is {plan.context_tokens:,} tokens."
    ]
    if plan.whole_conversations < plan.most_agents:
        sentences.append(
            "More agents than that fit where they share a prefix, are seldom all at their longest, "
            "or keep their tokens in host memory between turns."
        )
    start, *changes = plan.candidates
    advised = [_name(option) for option in changes if option.is_advised]
    if advised:
        sentences.append(
            f"The advice is: {'; '.join(advised)}. With {several(plan.compared_agents, 'agent')}, that takes the "
            f"cached share from {start.cached_pct:.1f}% to {_advised_option(plan).cached_pct:.1f}%."
        )
    if advised and start.most_agents != plan.most_agents:
        sentences.append(f"Without the advice, the server holds {several(start.most_agents, 'agent')}.")
    most = next(point for point in plan.curve if point.agents == plan.most_agents)
    if most.unordered_cached_pct is not None and most.cached_pct - most.unordered_cached_pct > 100 * COLLAPSE_SHARE:
        sentences.append(
            f"Leave a margin: the cached share of {several(plan.most_agents, 'agent')} falls from "
            f"{most.cached_pct:.1f}% to {most.unordered_cached_pct:.1f}% if they come in random order and not in turn."
        )
    worst = max((point for point in plan.curve if point.agents <= plan.most_agents), key=lambda point: point.lost_pct)
    if worst.lost_pct > 100 * COLLAPSE_SHARE:
        sentences.append(
            f"Reuse is not whole below the collapse either: with {several(worst.agents, 'agent')}, "
            f"{worst.lost_pct:.1f}% is lost."
        )
    if plan.strategy:
        sentences.append(f"Put `prefixbench proxy --url URL --strategy {plan.strategy}` before the server.")
    priced = [option for option in changes if option.price not in (None, NEEDS_ORDER)]
    larger = [option for option in priced if option.most_agents > NOTABLE_GAIN * plan.most_agents]
    if larger:
        largest = max(larger, key=lambda option: option.most_agents)
        sentences.append(f"With {_name(largest)} it would be {largest.most_agents:,} agents, but {largest.price}.")
    if plan.agents:
        asked = f"{several(plan.agents, 'agent')} {'will fit' if plan.holds_agents else 'will not fit'}"
        if plan.least_memory_gb:
            sentences.append(f"{asked}. The least memory for them is {plan.least_memory_gb:g} GB.")
        else:
            sentences.append(f"{asked}, and more memory on the card would not help with these settings.")
    return sentences


def curve_table(plan: Plan) -> Table:
    header = ["Agents", "Cached", "Lost", "Uncached tokens\nper conversation"]
    takes_turns = plan.curve[0].unordered_cached_pct is not None
    if takes_turns:
        header.append("Cached, in\nrandom order")
    if plan.ttft_error is not None:
        header += ["Mean\nTTFT", "90th\npercentile"]
    rows = []
    for point in plan.curve:
        row = [
            f"{'~' if point.is_scaled else ''}{point.agents:,}",
            f"{point.cached_pct:.1f}%",
            f"{point.lost_pct:.1f}%",
            f"{point.uncached_tokens:,}",
        ]
        if takes_turns:
            row.append(f"{point.unordered_cached_pct:.1f}%")
        if plan.ttft_error is not None:
            row += [
                NOTHING if time_s is None else f"{time_s:.3g} s" for time_s in (point.mean_ttft_s, point.p90_ttft_s)
            ]
        rows.append(row)
    caption = (
        "Lost: the share of the prompts after the first turn that is cached for a lone agent, and missed here. "
        f"Above {COLLAPSE_SHARE:.0%}, reuse has collapsed."
    )
    if takes_turns:
        caption += " Agents take turns, except in the column for a random order."
    if any(point.is_scaled for point in plan.curve):
        caption += " ~: fewer agents on a smaller server stood in for them."
    return Table("With the advised settings", header, rows, caption, text_columns=())


def options_table(plan: Plan) -> Table:
    header = ["Change", "Cache\n(tokens)", "Most\nagents", "Agents\ngained", "Cached", "Uncached\ntokens", "Advice"]
    caption = (
        "Each change is made on top of the advised ones above it. Cache: of one replica. Most agents: those that fit "
        "before they cost each other their reuse, however little that is. Cached and uncached tokens, "
        f"per conversation, are for {several(plan.compared_agents, 'agent')}."
    )
    return Table(
        "What each choice gains", header, list(map(_option_row, plan.candidates)), caption, text_columns=(0, 6)
    )


def _advised_option(plan: Plan) -> Option:
    """Gives the last change that is advised, which includes those before it."""
    return [option for option in plan.candidates if option.is_advised][-1]


def _name(option: Option) -> str:
    return f"the strategy {option.name}" if option.topic == "strategy" else option.name


def _option_row(option: Option) -> list[str]:
    name = _name(option)
    if option.cached_pct is None:
        return [name, f"{option.capacity_tokens:,}", "0", NOTHING, NOTHING, NOTHING, "does not fit"]
    advice = "advised" if option.is_advised else "no"
    if option.topic == "start" and not option.is_advised:
        advice = ""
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
    print_table(console, curve_table(plan))
    print_table(console, options_table(plan))
    for note in plan.notes:
        console.print(plain(note, "dim"))
    console.print(plain(f"\n{plan.command}\n"), soft_wrap=True)
    console.print(plain(headline(plan), "bold"))
    console.print(plain(" ".join(details(plan))))
