"""A run's report as a page."""

from pathlib import Path

from prefixbench.analysis.tables import load
from prefixbench.core.errors import several
from prefixbench.core.files import replace_file
from prefixbench.report.content import Report, run_report
from prefixbench.report.figures import pictures_of
from prefixbench.report.method import method
from prefixbench.report.page import Page, Picture, Section, Statement, glossary, render
from prefixbench.report.worst_misses import left_out, worst_misses

SIMULATED = "Simulated: no server ran. Every cached count and every time on this page comes from a model of the cache."


def html(reports: list[Report]) -> str:
    return render(*(_page(report, pictures_of(report)) for report in reports))


def write_report(folder: Path) -> Report:
    """Writes report.html and figures/ into a run folder."""
    report = run_report(load(folder))
    pictures = pictures_of(report)
    (folder / "figures").mkdir(exist_ok=True)
    for name, picture in pictures.items():
        replace_file(folder / "figures" / f"{name}.svg", picture.svg)
    replace_file(folder / "report.html", render(_page(report, pictures)).encode())
    return report


def _page(report: Report, pictures: dict[str, Picture]) -> Page:
    verdicts = [Statement(each.sentences[0], " ".join(each.sentences[1:]), each.topic) for each in report.answers]
    in_order = list(pictures.values())
    sections = [
        Section("Results", pictures=in_order[:1], tables=report.main_tables, terms=report.terms),
        Section("Notes", notes=report.notes),
        _misses(report),
        Section("More figures", pictures=in_order[1:]),
        Section("More tables", tables=report.detail_tables),
    ]
    if report.run:
        sections.append(method(report.run))
    sections.append(glossary())
    return Page(report.title, verdicts, sections, SIMULATED if report.is_simulated else "")


def _misses(report: Report) -> Section:
    misses = worst_misses(report.findings)
    paragraphs = []
    if misses:
        text = "The text that changed is marked."
        if not report.shows_text:
            text = "Prompt text is left out; prefixbench explain shows it."
        paragraphs.append(f"Tokens that were computed again, summed over an arm. The worst of each cause leads. {text}")
    unseen = left_out(report.findings, misses)
    notes = [f"prefixbench explain --format json has {several(unseen, 'smaller finding')} more."] if unseen else []
    return Section("The worst misses", paragraphs=paragraphs, misses=misses, notes=notes)
