"""A table of text, and its terminal and Markdown forms."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from rich.console import Console
from rich.text import Text

from prefixbench.core.errors import printable
from prefixbench.core.messages import Json

WIDTH = 100


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    groups: list[str] = field(default_factory=list)  # for each row, the heading that it stands under

    def is_text(self, column: int) -> bool:
        return column == 0 or self.header[column] in ("Verdict", "Paths")

    @property
    def sections(self) -> list[tuple[str, list[list[str]]]]:
        pairs = zip(self.groups or [""] * len(self.rows), self.rows, strict=True)
        return [(group, [row for _, row in rows]) for group, rows in groupby(pairs, lambda pair: pair[0])]


def arm_table(
    title: str, header: list[str], rows: list[Json], cells: Callable[[Json], list[str]], caption: str = ""
) -> Table:
    """A row for each arm. Where arms share a point of the sweep, it is named once, above them."""
    groups = [row.get("group", "") for row in rows]
    grouped = any(groups) and len(set(groups)) < len(rows)
    names = [row["label"] if grouped else row["arm"] for row in rows]
    marks = ["" if row.get("status", "ok") == "ok" or "Verdict" in header else f" ({row['status']})" for row in rows]
    body = [[name + mark, *cells(row)] for name, mark, row in zip(names, marks, rows, strict=True)]
    return Table(title, ["Arm", *header], body, caption, groups if grouped else [])


def cell(row: Json, field: str, spec: str = ",.0f", divisor: int = 1) -> str:
    if row.get(field) is None:
        return "unknown" if row["turns"] else "-"
    return format(row[field] if divisor == 1 else row[field] / divisor, spec)


def plain(text: str) -> Text:
    """Text that cannot steer a terminal."""
    return Text(printable(text))


def terminal() -> Console:
    console = Console(highlight=False)
    console.width = max(WIDTH, console.width) if console.is_terminal else WIDTH
    return console


def print_table(console: Console, table: Table) -> None:
    """A name that is too long gets a line of its own, so that no digit is ever cut off."""
    split = [name.split("\n") for name in table.header]
    header = [[([""] * 2 + lines)[index] for lines in split] for index in range(-max(map(len, split)), 0)]
    widths = [max(len(row[column]) for row in (*header, *table.rows)) for column in range(len(split))]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= console.width else " "
    widths[0] = max(3, min(widths[0], console.width - sum(widths[1:]) - len(gap) * (len(widths) - 1)))

    def show(row: list[str], style: str = "") -> None:
        if len(row[0]) > widths[0]:
            console.print(plain(row[0]), style=style)
            row = ["", *row[1:]]
        cells = (
            text.ljust(w) if table.is_text(i) else text.rjust(w)
            for i, (text, w) in enumerate(zip(row, widths, strict=True))
        )
        console.print(plain(gap.join(cells).rstrip()), style=style, soft_wrap=True)

    console.print(plain(table.title), style="bold")
    for row in header:
        show(row, "bold")
    console.print("─" * (sum(widths) + len(gap) * (len(widths) - 1)), soft_wrap=True)
    for group, rows in table.sections:
        if group:
            console.print(plain(f"{group}:"), style="italic")
        for row in rows:
            show(row)
    if table.caption:
        console.print(plain(table.caption), style="dim")
    console.print()


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&#~$]|(?<!\w)_|_(?!\w))", r"\\\1", printable(" ".join(text.split())))


def markdown_table(table: Table) -> str:
    rule = ["---" if table.is_text(column) else "---:" for column in range(len(table.header))]
    header, rows = list(map(markdown_text, table.header)), []
    for group, own in table.sections:
        rows += [[f"*{markdown_text(group)}*", *[""] * (len(header) - 1)]] if group else []
        rows += [list(map(markdown_text, row)) for row in own]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n\n".join(
        filter(None, [f"**{markdown_text(table.title)}**", "\n".join(lines), markdown_text(table.caption)])
    )


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)
