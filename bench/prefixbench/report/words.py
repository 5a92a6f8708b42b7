"""A report's sentences: its title, verdict and notes."""

from prefixbench.analysis.stats import TOO_FEW
from prefixbench.analysis.tables import Run
from prefixbench.chat import Json
from prefixbench.models import WEIGHTLESS

DEMO_NOTES = [
    "The demo does not stream: its TTFT, and so the wait, is the time to the whole reply.",
    "It runs each mode once with no cache reset, and its Hit% leaves out requests that came with no count.",
]


def run_title(run: Run) -> str:
    servers = dict.fromkeys(f"{s['model']} on {s['engine']}" for s in run.meta["servers"].values())
    return f"{run.meta['name']}: {', '.join(servers) or 'no server started'} ({run.meta['source']})"


def verdict(rows: list[Json]) -> str:
    """Only an arm that finished with no failure can win."""
    done = {row["arm"]: row for row in rows if row["status"] == "ok"}
    rivals = [row for row in done.values() if row.get("wait_s_change") is not None]
    if not done:
        return "No arm finished without failures."
    if not rivals:
        return "No arms can be compared for time."
    if all(row["verdict"] == TOO_FEW for row in rivals):
        return f"Too few {rivals[0].get('unit', 'run')}s to compare: at least 3 are needed."

    def ratio(row: Json) -> float:
        return float(row["wait_s"] / done[row["baseline"]]["wait_s"])

    if faster := [row for row in rivals if row["verdict"] == "faster"]:
        best = min(faster, key=ratio)
        gain = f"{1 - ratio(best):.0%} less than {best['baseline']}"
        return f"{best['arm']} gains most: {best['wait_s']:.3g} s of wait per conversation, {gain}."
    baselines = {row["baseline"] for row in rivals}
    opening = f"No arm is clearly faster than {baselines.pop() if len(baselines) == 1 else 'its baseline'}"
    if slower := [row for row in rivals if row["verdict"] == "slower"]:
        worst = max(slower, key=ratio)
        return f"{opening}; {worst['arm']} waits {ratio(worst):.1f} times as long."
    return f"{opening}, or clearly slower."


def run_notes(run: Run, rows: list[Json]) -> list[str]:
    notes = [f"{row['arm']} failed: {row['error']}" for row in rows if row["error"]]
    if unfinished := [row["arm"] for row in rows if row["status"] == "incomplete"]:
        notes.append(f"{len(unfinished)} arms did not finish: run again with the same --out to resume.")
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
        if server["device"] == "cpu" and not server["rankable"]:
            notes.append(f"{server['engine']} ran on its CPU fallback: do not rank engines by these times.")
        notes += server["notes"]
    if (run.folder / "superseded").exists():
        notes.append("Arms that were interrupted or failed were run again; their earlier lines are in superseded/.")
    return list(dict.fromkeys(notes))
