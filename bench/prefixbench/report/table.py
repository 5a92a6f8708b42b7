"""A table of text, and its terminal and Markdown forms."""

import re
from dataclasses import dataclass, field

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from prefixbench.core.errors import printable

WIDTH = 100
LEAST_NAME_WIDTH = 12


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]  # a line break in a heading is kept in the terminal
    rows: list[list[str]]
    caption: str = ""
    groups: list[str] = field(default_factory=list)  # for each row, the heading that it stands under
    text_columns: tuple[int, ...] = (0,)  # these hold words, and all others numbers
    meanings: dict[str, str] = field(default_factory=dict)  # what the columns mean, by their headings

    @property
    def legend(self) -> str:
        """Gives the meanings and the caption as one paragraph."""
        return f"{as_paragraph(self.meanings)} {self.caption}".strip()

    def is_text(self, column: int) -> bool:
        return column in self.text_columns

    @property
    def sections(self) -> list[tuple[str, list[list[str]]]]:
        """Gives each heading with the rows under it."""
        sections: list[tuple[str, list[list[str]]]] = []
        for index, row in enumerate(self.rows):
            group = self.groups[index] if self.groups else ""
            if not sections or sections[-1][0] != group:
                sections.append((group, []))
            sections[-1][1].append(row)
        return sections


def one_line(heading: str) -> str:
    return heading.replace("\n", " ")


def as_paragraph(meanings: dict[str, str]) -> str:
    return " ".join(f"{name}: {meaning}." for name, meaning in meanings.items())


def plain(text: str, style: str = "") -> Text:
    """Gives text that cannot steer a terminal."""
    return Text(printable(text), style)


def terminal() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = WIDTH
    return console


def print_table(console: Console, table: Table) -> None:
    """Only words are wrapped. Where the numbers alone are too wide, the table is too, so that no digit is cut."""
    widths = [_width(table, column) for column in range(len(table.header))]
    numbers_width = sum(width for column, width in enumerate(widths) if not table.is_text(column))
    least_width = numbers_width + len(widths) + LEAST_NAME_WIDTH * len(table.text_columns)
    has_room = sum(widths) + 2 * len(widths) <= console.width
    most_width = max(console.width, WIDTH, least_width)
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(has_room), 0, 0))
    for column, heading in enumerate(table.header):
        if table.is_text(column):
            grid.add_column(plain(heading), overflow="fold")
        else:
            grid.add_column(plain(heading), justify="right", no_wrap=True)
    for group, rows in table.sections:
        if group:
            grid.add_row(plain(f"{group}:", "italic"))
        for row in rows:
            grid.add_row(*map(plain, row))
    console.print(plain(table.title, "bold"))
    for line in console.render_lines(grid, console.options.update_width(most_width), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
    if table.legend:
        console.print(plain(table.legend, "dim"))
    console.print()


def _width(table: Table, column: int) -> int:
    texts = [*table.header[column].split("\n"), *(row[column] for row in table.rows)]
    if column == 0:
        texts += [f"{group}:" for group in table.groups]
    return max(map(cell_len, texts))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&#~$]|(?<!\w)_|_(?!\w))", r"\\\1", printable(" ".join(text.split())))


def markdown_table(table: Table) -> str:
    columns = range(len(table.header))
    rows = [list(map(markdown_text, table.header)), ["---" if table.is_text(column) else "---:" for column in columns]]
    for group, own in table.sections:
        if group:
            rows.append([f"*{markdown_text(group)}*" if column == 0 else "" for column in columns])
        rows += [list(map(markdown_text, row)) for row in own]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    parts = [f"**{markdown_text(table.title)}**", "\n".join(lines), markdown_text(table.legend)]
    return "\n\n".join(part for part in parts if part)


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)
