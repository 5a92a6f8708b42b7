"""The self-contained HTML report."""

import base64
import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader

from prefixbench.analysis.tables import load
from prefixbench.core.errors import printable
from prefixbench.core.files import replace_file
from prefixbench.report.content import Report, run_report
from prefixbench.report.figures import draw, png
from prefixbench.report.ledger_tables import MOST_FINDINGS, finding_place, finding_title


def _images(report: Report) -> dict[str, bytes]:
    return {name: png(figure) for name, figure in draw(report).items()}


def page(reports: list[Report], images: list[dict[str, bytes]] | None = None) -> str:
    environment = Environment(loader=PackageLoader("prefixbench.report", "."), autoescape=True, trim_blocks=True)
    environment.filters.update(base64=lambda data: base64.b64encode(data).decode(), command=shlex.join)
    environment.globals.update(title_of=finding_title, place_of=finding_place, most_findings=MOST_FINDINGS)
    sections = list(zip(reports, images or map(_images, reports), strict=True))
    return printable(environment.get_template("report.html.jinja").render(sections=sections))


def write_report(folder: Path) -> Report:
    """Writes report.html and figures/ into a run folder."""
    report = run_report(load(folder))
    images = _images(report)
    (folder / "figures").mkdir(exist_ok=True)
    for name, image in images.items():
        replace_file(folder / "figures" / f"{name}.png", image)
    replace_file(folder / "report.html", page([report], [images]).encode())
    return report
