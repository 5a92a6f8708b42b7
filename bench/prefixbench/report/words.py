"""A report's sentences: its title and its notes."""

from prefixbench.analysis.arm_summary import ArmSummary, Status
from prefixbench.analysis.comparison import DRIFT_FACTOR
from prefixbench.analysis.tables import Run
from prefixbench.models import is_weightless

DEMO_NOTES = [
    "The demo does not stream: its TTFT, and so the wait, is the time to the whole reply.",
    "It runs each mode once with no cache reset, and its Hit% leaves out requests that came with no count.",
]


def run_title(run: Run) -> str:
    servers = dict.fromkeys(f"{s['model']} on {s['engine']}" for s in run.meta["servers"].values())
    return f"{run.meta['name']}: {', '.join(servers) or 'no server started'} ({run.meta['source']})"


def _method_notes(run: Run, rows: list[ArmSummary]) -> list[str]:
    notes = []
    if run.meta["format"] == 1:
        notes.append(
            "This run was measured by older rules: each turn paid for the reply before it, which a live server holds. "
            "That counts against the strategies that only append. Run it again."
        )
    credit_tokens = sum(row.tokens.credit_tokens or 0 for row in rows)
    if credit_tokens:
        notes.append(
            "Some replies could not be left in the cache, as a live conversation would leave them. Uncached tokens and "
            f"waits are corrected for an estimated {credit_tokens:,} such tokens; TTFT and the ledger are as measured."
        )
    if any(row.is_ok and row.tokens.cached_tokens is None for row in rows):
        notes.append("Without cached counts, nothing shows whether the cache worked, or held the model's own replies.")
    if any(row.comparison.timed_apart for row in rows):
        notes.append(
            "Some arms did not take turns with their baseline. The intervals of their waits are widened by a factor "
            f"of {DRIFT_FACTOR:g}, since the machine's speed may have drifted in between."
        )
    for name, arm in run.meta["arms"].items():
        if arm["mends_agent"]:
            notes.append(
                f"{name} stands for an agent that was mended: its edits to the history are undone. "
                "The other strategies start from what the agent really sent."
            )
    return notes


def run_notes(run: Run, rows: list[ArmSummary]) -> list[str]:
    notes = [f"{row.arm} failed: {row.error}" for row in rows if row.status is Status.FAILED and row.error]
    for row in rows:
        if row.status is Status.DAMAGED:
            notes.append(f"{row.arm} has no numbers, as {row.error}: run again with the same --out to mend it.")
    notes += _method_notes(run, rows)
    if unfinished := [row.arm for row in rows if row.status is Status.INCOMPLETE]:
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
    if scripted := sorted({part for row in rows for part in row.scripted}):
        notes.append(f"Scripted, not from a model: {', '.join(scripted)}. The requests that they cause are real.")
    for server in run.meta["servers"].values():
        if is_weightless(server["model"] or ""):
            notes.append(
                "The model is weightless: token counts hold, but times and answers say nothing of a real model."
            )
        if server["device"] == "cpu" and not server["rankable"] and run.meta["source"] == "measured":
            notes.append(f"{server['engine']} ran on its CPU fallback: do not rank engines by these times.")
        notes += server["notes"]
    if (run.folder / "superseded").exists():
        notes.append("Arms that were interrupted or failed were run again; their earlier lines are in superseded/.")
    return list(dict.fromkeys(notes))
