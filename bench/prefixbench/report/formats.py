"""Prints reports to stdout."""

import csv
import json
import sys
from typing import Any

from prefixbench.report.content import Report
from prefixbench.report.table import inert, markdown_table, markdown_text, plain, print_table, terminal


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
        from prefixbench.report.html import page

        print(page(reports))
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
    return "\n\n".join([*opening, *map(markdown_table, report.tables), notes]).strip()


def _print(report: Report) -> None:
    console = terminal()
    console.print(plain(report.title), style="bold")
    console.print(plain("\n".join(report.verdicts)))
    console.print()
    for table in report.tables:
        print_table(console, table)
    for note in report.notes:
        console.print(plain(f"- {note}"))
