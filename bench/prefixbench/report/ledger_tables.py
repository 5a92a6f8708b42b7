"""The ledger and its findings as tables, for `explain` and for every run's report."""

import sys
from typing import TYPE_CHECKING

import msgspec

from prefixbench.chat import Json
from prefixbench.errors import several
from prefixbench.ledger_lines import PARTS
from prefixbench.report.table import Table, arm_table, plain, print_table, terminal

if TYPE_CHECKING:
    from prefixbench.misses.explanation import Explanation

MOST_FINDINGS = 10


def ledger_table(rows: list[Json]) -> Table | None:
    if not rows:
        return None
    columns = {"prompt_tokens": "prompt"} | PARTS | {"reply_tokens": "reply in new"}
    if all(row["cached_tokens"] is None for row in rows):
        columns = {"prompt_tokens": "prompt", "reusable_tokens": "reusable"} | {
            field: name for field, name in columns.items() if field != "prompt_tokens" and rows[0][field] is not None
        }

    def cells(row: Json) -> list[str]:
        counts = ["unknown" if row[field] is None else f"{row[field]:,}" for field in columns]
        return [*counts, "-" if row["reuse_pct"] is None else f"{row['reuse_pct']:.1f}"]

    broken = {
        "resent: client": "resent:\nclient",
        "resent: template": "resent:\ntemplate",
        "unexplained": "unex-\nplained",
    }
    broken |= {"lost in server": "lost in\nserver", "reply in new": "(reply\nin new)", "rounding": "round-\ning"}
    header = [*(broken.get(name, name).capitalize() for name in columns.values()), "Reuse%"]
    caption = "The parts add up to the prompt. Reuse% is the share of what was sent before that is still reusable."
    return arm_table("Ledger (tokens)", header, rows, cells, caption)


def finding_title(finding: Json) -> str:
    seconds = "" if finding["seconds_lost"] is None else f" and {finding['seconds_lost']:.3g} s"
    loss = several(finding["tokens_lost"], "token") + seconds
    return f"{finding['cause']}: {loss} in {several(finding['requests'], 'request')} of {finding['arm']}"


def finding_place(finding: Json) -> str:
    return f"Worst in {finding['conversation']}, turn {finding['turn']}" + (
        f": {finding['where']}" if finding["where"] else ""
    )


def print_explanation(explanation: "Explanation", form: str) -> None:
    findings = explanation.findings
    if form == "json":
        parts = {"requests": explanation.requests, "ledger": explanation.ledger, "findings": findings}
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(parts | {"notes": explanation.notes})) + b"\n")
        return
    console = terminal()
    if table := ledger_table(explanation.ledger):
        print_table(console, table)
    if not findings:
        console.print("Nothing that was sent before had to be computed again.\n")
    for rank, finding in enumerate(findings[:MOST_FINDINGS], 1):
        console.print(plain(f"{rank}. {finding_title(finding)}"), style="bold")
        quotes = [
            f"{side + ':':8}{finding[side]!r}" for side in ("before", "after") if finding["before"] or finding["after"]
        ]
        for line in (finding_place(finding), *quotes, f"Fix: {finding['fix']}"):
            console.print(plain(f"   {line}"), soft_wrap=True)
        console.print()
    more = [f"{len(findings) - MOST_FINDINGS} smaller findings are in --format json."] * (len(findings) > MOST_FINDINGS)
    for note in (*more, *explanation.notes):
        console.print(plain(f"- {note}"), soft_wrap=True)
