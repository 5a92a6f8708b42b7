"""A check as a page."""

from dataclasses import replace

from prefixbench.checker.result import Check
from prefixbench.report import check_words
from prefixbench.report.check_tables import findings, table_of
from prefixbench.report.page import Page, Section, Statement, glossary, render

MEANINGS = {
    "Case": "a kind of request that agents send",
    "Expected": "tokens that the cache should have served",
    "Got": "those that it did serve",
}


def check_page(check: Check) -> str:
    headline, *details = check_words.verdict(check)
    table = table_of(check)
    table = replace(
        table, meanings={name: MEANINGS[name] for name in table.header if name in MEANINGS} | table.meanings
    )
    sections = [
        Section("Cases", tables=[table] if table.rows else []),
        Section("Causes and fixes", notes=findings(check)),
        Section("Notes", notes=check_words.notes(check)),
        glossary("Prefix cache", "Turn", "Chat template"),
    ]
    return render(Page(check_words.title(check), [Statement(headline, " ".join(details))], sections))
