"""The table of a check, and its form in a terminal."""

import json

from prefixbench.checker.result import (
    Case,
    Check,
    Evidence,
    FolderCheck,
    LateSystem,
    Name,
    Order,
    Outcome,
    ServerCheck,
    TemplateCheck,
)
from prefixbench.report import check_words
from prefixbench.report.table import Table, plain, print_table, terminal

RESULTS = {
    Outcome.KEPT: "ok",
    Outcome.LOST: "LOSES",
    Outcome.REFUSED: "refused",
    Outcome.UNSURE: "unsure",
    Outcome.NOT_TRIED: "untried",
}
FOLDER_COLUMNS = {
    Name.GROWING_CONVERSATION: "Chat",
    Name.CHAT_WITHOUT_TOOLS: "No\ntools",
    Name.TOOL_LOOP: "Loop",
    Name.TOOL_LOOP_WITHOUT_REASONING: "Bare\nloop",
    Name.TURN_AFTER_REASONING: "New\nturn",
    Name.TURN_AFTER_TOOLS: "Bare\nturn",
}
FIRST = {Order.SYSTEM_FIRST: "system", Order.TOOLS_FIRST: "tools", Order.NO_TOOLS: "-", None: ""}
LATE = {
    LateSystem.IN_PLACE: "stays",
    LateSystem.MOVED: "moved",
    LateSystem.DROPPED: "dropped",
    LateSystem.REFUSED: "refused",
    None: "",
}


def table_of(check: Check) -> Table:
    if isinstance(check, FolderCheck):
        return _folder_table(check)
    is_estimate = isinstance(check, ServerCheck) and check.evidence is Evidence.TIMING
    rows = [_case_row(case, "~" if is_estimate else "") for case in check.cases]
    header = ["Case", "Result", "Expected", "Got"]
    return Table("Tokens reused", header, rows, text_columns=(0, 1))


def _case_row(case: Case, mark: str) -> list[str]:
    expected = "" if case.expected_tokens is None else f"{case.expected_tokens:,}"
    got = "" if case.got_tokens is None else f"{mark}{case.got_tokens:,}"
    return [check_words.TITLES[case.name], RESULTS[case.outcome], expected, got]


def findings(check: Check) -> list[str]:
    """Gives each cause with its fix, once for all the cases that share them."""
    if isinstance(check, FolderCheck):
        return []
    titles: dict[str, list[str]] = {}
    for case in check.cases:
        quote = f" It wrote {case.before!r}, and then {case.after!r}." if case.ok is False and case.before else ""
        if case.what:
            titles.setdefault(f"{case.what}{quote} {case.fix}".strip(), []).append(check_words.TITLES[case.name])
    return [f"{'; '.join(names)}: {text}" for text, names in titles.items()]


def _folder_table(check: FolderCheck) -> Table:
    header = ["Template", "Result", *FOLDER_COLUMNS.values(), "First", "Date", "Late\nsystem", "Cure"]
    caption = (
        'Numbers are the tokens that a case loses, and "x" is a refusal. Bare cases send no reasoning back. '
        'Under First, "-" means that tools are left out.'
    )
    rows = [_folder_row(template) for template in check.templates]
    return Table("Tokens lost", header, rows, caption, text_columns=(0, len(header) - 1))


def _folder_row(check: TemplateCheck) -> list[str]:
    lost = {case.name: "x" if case.ok is None else f"{case.rewritten_tokens:,}" for case in check.cases}
    options = [case.option for case in check.cases if case.option and case.ok is False]
    cures = {f"{key}={json.dumps(value)}" for option in options for key, value in option.items()}
    return [
        check.template.removesuffix(".jinja"),
        {True: "ok", False: "LOSES", None: "error"}[check.ok],
        *(lost.get(name, "") for name in FOLDER_COLUMNS),
        FIRST[check.order],
        "yes" if check.writes_date else "",
        LATE[check.late_system],
        " ".join(sorted(cures)),
    ]


def print_check(check: Check) -> None:
    console, table = terminal(), table_of(check)
    console.print(plain(check_words.title(check), "bold"))
    if isinstance(check, FolderCheck):
        console.width = max(console.width, 160)
    if table.rows:
        print_table(console, table)
    for line in (*findings(check), *check_words.notes(check)):
        console.print(plain(f"- {line}"))
    verdict, *evidence = check_words.verdict(check)
    for line in filter(None, evidence):
        console.print(plain(f"- {line}"))
    console.print(plain(verdict, "bold"))
