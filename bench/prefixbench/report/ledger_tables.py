"""The ledger and its findings as tables, for `explain` and for every run's report."""

import csv
import sys
from typing import TYPE_CHECKING

import msgspec

from prefixbench.core.errors import printable, several
from prefixbench.core.messages import Json
from prefixbench.misses.findings import Finding
from prefixbench.report.table import Table, arm_table, inert, plain, print_table, terminal
from prefixbench.results.ledger_lines import PARTS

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


def finding_title(finding: Finding) -> str:
    seconds = "" if finding["seconds_lost"] is None else f" and {finding['seconds_lost']:.3g} s"
    loss = several(finding["tokens_lost"], "token") + seconds
    return f"{finding['cause']}: {loss} in {several(finding['requests'], 'request')} of {finding['arm']}"


def finding_place(finding: Finding) -> str:
    return f"Worst in {finding['conversation']}, turn {finding['turn']}" + (
        f": {finding['where']}" if finding["where"] else ""
    )


def print_explanation(explanation: "Explanation", form: str) -> None:
    if form == "json":
        parts = {name: getattr(explanation, name) for name in ("requests", "ledger", "findings", "gaps", "notes")}
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(parts)) + b"\n")
    elif form == "csv":
        _print_csv(explanation)
    else:
        _print_text(explanation)


def _print_csv(explanation: "Explanation") -> None:
    """Prints a row for each request. The notes go to stderr."""

    rows = explanation.requests
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    for note in explanation.notes:
        print(printable(note), file=sys.stderr)


def _without_findings(explanation: "Explanation") -> str:
    if explanation.gaps:
        return "No loss was found in what could be judged, but that is not everything: see below."
    if all(row["reuse_pct"] is None for row in explanation.ledger):
        return "No request repeats anything of an earlier one, so there is no reuse to judge."
    if any(row["cached_tokens"] is None for row in explanation.ledger):
        return "The requests allow all but a few tokens to be reused. Whether the server reused them is not known."
    return "No request had more than a few tokens computed again."


def _print_text(explanation: "Explanation") -> None:
    console, findings, rows = terminal(), explanation.findings, explanation.ledger
    if explanation.is_log:
        (row,) = rows
        sides = f", and {several(row['side_requests'], 'side request')}" if row["side_requests"] else ""
        turns = several(row["requests"] - row["side_requests"], "request")
        console.print(f"{turns} in {several(row['conversations'], 'conversation')}{sides}.\n")
    if table := ledger_table(rows):
        print_table(console, table)
    if not findings:
        console.print(f"{_without_findings(explanation)}\n", soft_wrap=True)
    for rank, finding in enumerate(findings[:MOST_FINDINGS], 1):
        console.print(plain(f"{rank}. {finding_title(finding)}"), style="bold")
        lines = [finding_place(finding)]
        if finding["before"] or finding["after"]:
            lines += [f"before: {finding['before']!r}", f"after:  {finding['after']!r}"]
        for line in (*lines, f"Fix: {finding['fix']}"):
            console.print(plain(f"   {line}"), soft_wrap=True)
        console.print()
    if len(findings) > MOST_FINDINGS:
        console.print(f"- {len(findings) - MOST_FINDINGS} smaller findings are in --format json.")
    for note in explanation.notes:
        console.print(plain(f"- {note}"), soft_wrap=True)
