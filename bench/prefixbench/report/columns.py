"""Builds a table with a row for each arm from a list of columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.report.phrases import percent_down
from prefixbench.report.table import Table, one_line


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[ArmSummary], str]
    meaning: str = ""  # empty where another column or the caption explains it
    is_text: bool = False


def numbers(heading: str, value: Callable[[ArmSummary], float | None], spec: str = ",.0f", meaning: str = "") -> Column:
    """Makes a column of numbers. An arm that never ran has a dash, and a missing count is called unknown."""

    def cell(arm: ArmSummary) -> str:
        found = value(arm)
        if found is None:
            return "unknown" if arm.turns else "-"
        return format(found, spec)

    return Column(heading, cell, meaning)


def shares(heading: str, value: Callable[[ArmSummary], float | None], meaning: str) -> Column:
    """Makes a column of percentages, none of which is rounded up to 100."""
    unknown = numbers(heading, value).cell

    def cell(arm: ArmSummary) -> str:
        found = value(arm)
        return unknown(arm) if found is None else percent_down(found)

    return Column(heading, cell, meaning)


def arm_table(
    title: str, columns: Sequence[Column], arms: Sequence[ArmSummary], caption: str = "", marks_status: bool = True
) -> Table:
    """Where arms share a point of the sweep, it is named once, above them."""
    groups = [arm.group for arm in arms]
    is_grouped = any(groups) and len(set(groups)) < len(arms)
    rows = []
    for arm in arms:
        name = arm.label if is_grouped else arm.arm
        if marks_status and not arm.is_ok:
            name += f" ({arm.status})"
        rows.append([name, *(column.cell(arm) for column in columns)])
    header = ["Arm", *(column.heading for column in columns)]
    text_columns = (0, *(place for place, column in enumerate(columns, 1) if column.is_text))
    meanings = {one_line(column.heading): column.meaning for column in columns if column.meaning}
    return Table(title, header, rows, caption, groups if is_grouped else [], text_columns, meanings)
