"""Prints reports to stdout."""

import csv
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from prefixbench.core.errors import printable, several
from prefixbench.core.waiting import waiting
from prefixbench.report.content import Report
from prefixbench.report.phrases import listed
from prefixbench.report.table import as_paragraph, inert, markdown_table, markdown_text, plain, print_table, terminal

SCREEN_LINES = 40


def print_reports(reports: list[Report], form: str) -> None:
    rows = [row for report in reports for row in _rows(report)]
    if form == "json":
        print(json.dumps(rows, indent=2, allow_nan=False))
    elif form == "csv":
        writer = csv.DictWriter(
            sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    elif form == "markdown":
        print("\n\n".join(map(_markdown, reports)))
    elif form == "html":
        from prefixbench.report.html import html

        with waiting("Drawing the figures"):
            page = html(reports)
        print(page)
    else:
        for report in reports:
            _print(report)


def _rows(report: Report) -> list[dict[str, Any]]:
    """Gives each arm's flat fields, and those of its comparison with an earlier run."""
    against_earlier = {arm.arm: arm.comparison for _, arm in report.comparison.pairs} if report.comparison else {}
    rows = []
    for arm in report.rows:
        row = arm.fields() | {"run": report.run.folder.name if report.run else None}
        if arm.arm in against_earlier:
            row |= {f"earlier_{name}": value for name, value in against_earlier[arm.arm].fields().items()}
        rows.append(row)
    return rows


def _markdown(report: Report) -> str:
    notes = "\n".join(f"- {markdown_text(note)}" for note in report.notes)
    opening = [f"## {markdown_text(report.title)}", *map(markdown_text, report.verdicts)]
    main = [*map(markdown_table, report.main_tables), markdown_text(as_paragraph(report.terms))]
    return "\n\n".join([*opening, *main, *map(markdown_table, report.detail_tables), notes]).strip()


def _print(report: Report) -> None:
    """Prints everything. The verdict and its table come last, so that they stay on the screen."""
    console = terminal()
    console.print(plain(f"{report.title}\n", "bold"))
    for table in (*report.detail_tables, *report.main_tables):
        print_table(console, table)
    console.print(plain(as_paragraph(report.terms), "dim"))
    for note in report.notes:
        console.print(plain(f"- {note}"))
    _print_verdicts(console, report)


class _Extent(NamedTuple):
    """How much of a report stands above its verdict."""

    has_tables: bool = True
    has_legends: bool = True
    has_terms: bool = True
    notes: int = 1


_EXTENTS = [  # the first that fits the screen is used
    _Extent(notes=3),
    _Extent(),
    _Extent(has_terms=False),
    _Extent(has_legends=False, has_terms=False),
    _Extent(has_tables=False, has_terms=False, notes=3),
]


def print_brief(report: Report, folder: Path) -> None:
    """Prints one screen, with the verdict last. What would not fit is left to `report`."""
    console = terminal()
    for extent in _EXTENTS:
        with console.capture() as screen:
            _print_brief(console, report, folder, extent)
        if screen.get().count("\n") <= SCREEN_LINES:
            break
    _print_brief(console, report, folder, extent)


def _print_brief(console: Console, report: Report, folder: Path, extent: _Extent) -> None:
    console.print(plain(report.title, "bold"))
    if extent.has_tables:
        for table in report.main_tables:
            print_table(console, table if extent.has_legends else replace(table, meanings={}, caption=""))
    if extent.has_terms:
        console.print(plain(as_paragraph(report.terms), "dim"))
    for note in report.notes[: extent.notes]:
        console.print(plain(f"- {note}"))
    rest = ["More tables" if extent.has_tables else f"The tables of {several(len(report.rows), 'arm')}"]
    if not extent.has_terms:
        rest.append("what the names mean")
    if len(report.notes) > extent.notes:
        rest.append(several(len(report.notes) - extent.notes, "more note"))
    console.print(plain(f"- {listed(rest)}: prefixbench report {shlex.quote(str(folder))}"), soft_wrap=True)
    _print_verdicts(console, report)


def _print_verdicts(console: Console, report: Report) -> None:
    console.print()
    for answer, verdict in zip(report.answers, report.verdicts, strict=True):
        text = plain(verdict)
        text.highlight_words([printable(answer.sentences[0])], "bold")
        console.print(text)
