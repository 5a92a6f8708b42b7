"""A report's sentences: its title, verdict and notes."""

from prefixbench.analysis.tables import Run
from prefixbench.chat import Json
from prefixbench.models import WEIGHTLESS

CLOSE_RATIO = 1.1  # of arms this near the fastest, the one that keeps most facts is recommended
DEMO_NOTES = [
    "The demo does not stream: its TTFT, and so the wait, is the time to the whole reply.",
    "It runs each mode once with no cache reset, and its Hit% leaves out requests that came with no count.",
]


def run_title(run: Run) -> str:
    servers = dict.fromkeys(f"{s['model']} on {s['engine']}" for s in run.meta["servers"].values())
    return f"{run.meta['name']}: {', '.join(servers) or 'no server started'} ({run.meta['source']})"


def verdicts(rows: list[Json], times_count: bool) -> list[str]:
    """A sentence for each case."""
    cases: dict[str | None, list[Json]] = {}
    for row in rows:
        cases.setdefault(row.get("case"), []).append(row)
    return [
        (f"{case}: " if case and len(cases) > 1 else "") + _verdict(own, times_count) for case, own in cases.items()
    ]


def _verdict(rows: list[Json], times_count: bool) -> str:
    """Only an arm that finished with no failure can win. With no telling times, uncached tokens decide."""
    done = {row["arm"]: row for row in rows if row["status"] == "ok"}
    if not done:
        return "No arm finished without failures."
    known = {key: all(row[key] is not None for row in done.values()) for key in ("wait_s", "uncached_tokens")}
    timed = known["wait_s"] and (times_count or not known["uncached_tokens"])
    field, change = ("wait_s", "wait_s_change") if timed else ("uncached_per_conversation", "uncached_change")
    rivals = [row for row in done.values() if row.get(change) is not None]
    if len(rows) == 1 and rows[0][field] is not None:
        return f"{rows[0]['arm']} {_amount(rows[0], timed)} per conversation, with no other arm to compare."
    if not rivals:
        return "No arms can be compared for time."
    if all(row.get(f"{change}_high") is None for row in rivals):
        return f"Too few {rivals[0].get('unit', 'run')}s to compare: at least 3 are needed."
    one_strategy = len({row["label"] for row in rows}) == 1

    def name(row: Json) -> str:
        return str(row["group"] if one_strategy else row["label"])

    def ratio(row: Json) -> float:
        return float(row[field] / done[row["baseline"]][field])

    def where(row: Json) -> str:
        swept = row["group"].removeprefix(row.get("case") or "").strip()
        return f" at {swept}" if swept and not one_strategy else ""

    if better := [row for row in rivals if (row[f"{change}_high"] or 0) < 0]:
        close = [row for row in better if ratio(row) <= CLOSE_RATIO * min(map(ratio, better))]
        best = max(close, key=lambda row: (row.get("facts_in_prompt_least_pct") or 0, -ratio(row)))
        base = done[best["baseline"]]
        gain = f"{_amount(best, timed)} per conversation, {1 - ratio(best):.0%} less than {name(base)}"
        return f"Use {name(best)}:{where(best)} it {gain}{_price(best, base)}."
    baselines = {name(done[row["baseline"]]) for row in rivals}
    opening = f"Keep {baselines.pop() if len(baselines) == 1 else 'the baseline'}: nothing is clearly better"
    if worse := [row for row in rivals if (row[f"{change}_low"] or 0) > 0]:
        worst = max(worse, key=ratio)
        times = f"waits {ratio(worst):.1f} times as long" if timed else f"prefills {ratio(worst):.1f} times as much"
        return f"{opening}, and {name(worst)}{where(worst)} {times}."
    return f"{opening}, or clearly worse."


def _amount(row: Json, timed: bool) -> str:
    return f"waits {row['wait_s']:.3g} s" if timed else f"prefills {row['uncached_per_conversation']:,.0f} tokens"


def _price(row: Json, base: Json) -> str:
    """What the gain costs in facts, and in the server's work."""
    words = ""
    if row["facts"]:
        kept, base_kept = row["facts_in_prompt_least_pct"], base["facts_in_prompt_pct"]
        least = "at least " if row["facts_in_prompt_pct"] is None else ""
        if kept == 100:
            words = ", and forgets nothing"
        elif base_kept is not None and kept >= base_kept:
            words = f", and keeps no fewer facts ({least}{kept:.0f}%)"
        elif base_kept is None:
            words = f", and keeps {least}{kept:.0f}% of the facts in its prompt"
        else:
            words = f", but keeps {least or 'only '}{kept:.0f}% of the facts in its prompt"
    work, base_work = row["uncached_tokens"], base["uncached_tokens"]
    if work and base_work and work > 1.1 * base_work:
        words += f"; the server prefills {work / base_work - 1:.0%} more"
    return words


def run_notes(run: Run, rows: list[Json]) -> list[str]:
    notes = [f"{row['arm']} failed: {row['error']}" for row in rows if row["error"]]
    if unfinished := [row["arm"] for row in rows if row["status"] == "incomplete"]:
        notes.append(f"{len(unfinished)} arms did not finish: run again with the same --out to resume.")
    notes += run.meta["notes"]
    if len(machines := set(run.passes.hardware.dropna())) > 1:
        notes.append(
            f"Arms ran on unlike hardware, and are compared for time only on like: {'; '.join(sorted(machines))}."
        )
    if any(entry.approximate for entries in run.entries.values() for entry in entries):
        notes.append(
            "The ledger's parts are approximate, as the server's tokens are not at hand; its totals are exact."
        )
    for arm, warnings in zip(run.passes.arm, run.passes.warnings, strict=True):
        notes += [f"{arm}: {warning}" for warning in warnings]
    if (run.passes.cold == "unverified").any():
        notes.append("cold: unverified. With no cache hits to see, a cold start cannot be proven.")
    if scripted := sorted({part for row in rows if row["scripted"] for part in row["scripted"].split(", ")}):
        notes.append(f"Scripted, not from a model: {', '.join(scripted)}. The requests that they cause are real.")
    for server in run.meta["servers"].values():
        if server["model"] == WEIGHTLESS:
            notes.append(
                "The model is weightless: token counts hold, but times and answers say nothing of a real model."
            )
        if server["device"] == "cpu" and not server["rankable"] and run.meta["source"] == "measured":
            notes.append(f"{server['engine']} ran on its CPU fallback: do not rank engines by these times.")
        notes += server["notes"]
    if (run.folder / "superseded").exists():
        notes.append("Arms that were interrupted or failed were run again; their earlier lines are in superseded/.")
    return list(dict.fromkeys(notes))
