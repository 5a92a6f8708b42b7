"""A table of text, and its terminal and Markdown forms."""

import re
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from prefixbench.chat import Json

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""

    def is_text(self, column: int) -> bool:
        return column == 0 or self.header[column] in ("Verdict", "Paths")


def cell(row: Json, field: str, spec: str = ",.0f", divisor: int = 1) -> str:
    if row.get(field) is None:
        return "unknown" if row["turns"] else "-"
    return format(row[field] if divisor == 1 else row[field] / divisor, spec)


def plain(text: str) -> Text:
    """Text that cannot steer a terminal."""
    return Text(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", text))


def terminal() -> Console:
    console = Console(highlight=False)
    console.width = max(WIDTH, console.width) if console.is_terminal else WIDTH
    return console


def print_table(console: Console, table: Table) -> None:
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1), collapse_padding=True)
    for column, name in enumerate(table.header):
        # Names wrap, so that no digit is ever cut off.
        text = table.is_text(column)
        widest = max(len(cell) for cell in (*name.split("\n"), *(row[column] for row in table.rows)))
        grid.add_column(
            plain(name),
            justify="left" if text else "right",
            overflow="fold",
            min_width=None if text else widest,
            no_wrap=not text,
        )
    for row in table.rows:
        grid.add_row(*map(plain, row))
    console.print(plain(table.title), style="bold")
    console.print(grid, crop=False)
    if table.caption:
        console.print(plain(table.caption), style="dim")
    console.print()


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&#~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    rule = ["---" if table.is_text(column) else "---:" for column in range(len(table.header))]
    header, *rows = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n\n".join(
        filter(None, [f"**{markdown_text(table.title)}**", "\n".join(lines), markdown_text(table.caption)])
    )
