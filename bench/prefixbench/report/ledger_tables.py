"""The ledger and its findings as tables, for `explain` and for every run's report."""

import csv
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from prefixbench.core.errors import printable, several
from prefixbench.misses.findings import Finding
from prefixbench.report.table import Table, inert, plain, print_table, terminal

if TYPE_CHECKING:
    from prefixbench.misses.explanation import Explanation

MOST_FINDINGS = 10


LEDGER_HEADINGS = {
    "prompt_tokens": "Prompt",
    "reusable_tokens": "Reusable",
    "cached_tokens": "Cached",
    "new_tokens": "New",
    "resent_client_tokens": "Resent:\nclient",
    "resent_template_tokens": "Resent:\ntemplate",
    "rounding_tokens": "Rounding",
    "lost_tokens": "Lost in\nserver",
    "unexplained_tokens": "Unex-\nplained",
    "reply_tokens": "(reply\nin new)",
}


def ledger_table(names: list[str], sums: Sequence[Mapping[str, Any]]) -> Table:
    """`sums` holds the ledger's totals for each name. Without cached counts, only the client's parts are shown."""
    fields = [field for field in LEDGER_HEADINGS if field != "reusable_tokens"]
    if all(own["cached_tokens"] is None for own in sums):
        fields = [field for field in LEDGER_HEADINGS if any(own[field] is not None for own in sums)]
    rows = []
    for name, own in zip(names, sums, strict=True):
        counts = ["unknown" if own[field] is None else f"{own[field]:,}" for field in fields]
        rows.append([name, *counts, "-" if own["reuse_pct"] is None else f"{own['reuse_pct']:.1f}"])
    caption = "The parts add up to the prompt. Reuse% is the share of what was sent before that is still reusable."
    return Table("Ledger (tokens)", ["Arm", *(LEDGER_HEADINGS[field] for field in fields), "Reuse%"], rows, caption)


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
    if rows:
        print_table(console, ledger_table([row["arm"] for row in rows], rows))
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
