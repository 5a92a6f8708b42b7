"""Prints what `explain` found."""

import csv
import sys

import msgspec
from rich.text import Text

from prefixbench.core.errors import printable, several
from prefixbench.misses.result import Explanation
from prefixbench.report.glossary import cause_in_words
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.phrases import percent_down
from prefixbench.report.table import Table, inert, plain, print_table, terminal
from prefixbench.report.worst_misses import Piece, left_out, worst_misses


def print_explanation(explanation: Explanation, form: str, name: str = "") -> None:
    if form == "json":
        parts = {part: getattr(explanation, part) for part in ("requests", "ledger", "findings", "gaps", "notes")}
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(parts)) + b"\n")
    elif form == "csv":
        _print_csv(explanation)
    elif form == "html":
        _print_page(explanation, name)
    else:
        _print_text(explanation)


def _print_csv(explanation: Explanation) -> None:
    """Prints a row for each request. The notes go to stderr."""
    rows = explanation.requests
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    for note in explanation.notes:
        print(printable(note), file=sys.stderr)


def _verdict(explanation: Explanation) -> tuple[str, str]:
    """Gives the headline, and what follows it."""
    findings = explanation.findings
    if not findings:
        return _without_findings(explanation), ""
    worst = findings[0]
    lost = several(sum(finding["tokens_lost"] for finding in findings), "token")
    place = "" if explanation.is_log else f" in {worst['arm']}"
    cause = cause_in_words(worst["cause"])
    details = f"The largest cause, with {worst['tokens_lost']:,} of them{place}: {cause}. Fix: {worst['fix']}"
    if explanation.gaps:
        details += " Not everything could be judged: see the notes."
    return f"{lost} could have come from the cache, and did not.", details


def _without_findings(explanation: Explanation) -> str:
    if explanation.gaps:
        return "No loss was found in what could be judged, but that is not everything: see the notes."
    if all(row["reuse_pct"] is None for row in explanation.ledger):
        return "No request repeats anything of an earlier one, so there is no reuse to judge."
    if any(row["cached_tokens"] is None for row in explanation.ledger):
        return "The requests allow all but a few tokens to be reused. Whether the server reused them is not known."
    return "No request had more than a few tokens computed again."


def _size_of_log(explanation: Explanation) -> str:
    if not explanation.is_log:
        return ""
    (row,) = explanation.ledger
    sides = f", and {several(row['side_requests'], 'side request')}" if row["side_requests"] else ""
    turns = several(row["requests"] - row["side_requests"], "request")
    return f"{turns} in {several(row['conversations'], 'conversation')}{sides}."


def _tables(explanation: Explanation) -> list[Table]:
    rows = explanation.ledger
    return [ledger_table([row["arm"] for row in rows], rows)] if rows else []


def _notes(explanation: Explanation) -> list[str]:
    notes = list(explanation.notes)
    shares = [row["reuse_pct"] for row in explanation.ledger if row["reuse_pct"] is not None]
    if shares and min(shares) < 100:
        where = "" if len(shares) == 1 else " in the worst arm"
        notes.append(
            f"The requests allow {percent_down(min(shares))}% of the tokens sent before to be reused{where}. "
            "--fail-under tests this share."
        )
    unseen = left_out(explanation.findings, worst_misses(explanation.findings))
    if unseen:
        notes.append(f"--format json has {several(unseen, 'smaller finding')} more.")
    return notes


def _print_page(explanation: Explanation, name: str) -> None:
    from prefixbench.report.page import Page, Section, Statement, glossary, render

    sections = [
        Section("The worst misses", misses=worst_misses(explanation.findings)),
        Section("Tokens", tables=_tables(explanation)),
        Section("Notes", notes=_notes(explanation)),
        glossary("Prefix cache", "Miss", "Turn", "Chat template"),
    ]
    verdict = Statement(*_verdict(explanation), topic=_size_of_log(explanation))
    print(render(Page(f"Why the requests of {name} miss the cache", [verdict], sections)))


def _excerpt(label: str, pieces: list[Piece]) -> Text:
    """Quotes the text on one line. What changed stands between « and », which shows without colours too."""
    text = Text(f"   {label} '")
    for piece in pieces:
        escaped = repr(piece.text)[1:-1]
        text.append(plain(f"«{escaped}»", "bold") if piece.is_changed else plain(escaped))
    return text.append("'")


def _print_text(explanation: Explanation) -> None:
    console = terminal()
    if explanation.is_log:
        console.print(f"{_size_of_log(explanation)}\n")
    for table in _tables(explanation):
        print_table(console, table)
    for rank, miss in enumerate(worst_misses(explanation.findings), 1):
        console.print(plain(f"{rank}. {miss.title}", "bold"))
        console.print(plain(f"   {miss.place}"), soft_wrap=True)
        if miss.before or miss.after:
            console.print(_excerpt("before:", miss.before), soft_wrap=True)
            console.print(_excerpt("after: ", miss.after), soft_wrap=True)
        console.print(plain(f"   Fix: {miss.fix}\n"), soft_wrap=True)
    for note in _notes(explanation):
        console.print(plain(f"- {note}"), soft_wrap=True)
    console.print(plain(" ".join(_verdict(explanation)).strip(), "bold"), soft_wrap=True)
