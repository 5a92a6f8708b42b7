"""A self-contained HTML page, built from plain parts. Any command can write one; all text in it stays text."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from prefixbench.core.errors import printable
from prefixbench.report.glossary import TERMS
from prefixbench.report.table import Table
from prefixbench.report.worst_misses import Miss


@dataclass(frozen=True)
class Statement:
    """A verdict at the top of a page."""

    headline: str
    details: str = ""
    topic: str = ""  # what it is about, in small type above it


@dataclass(frozen=True)
class Picture:
    svg: bytes
    alt: str  # what it shows, for a reader who cannot see it

    @property
    def url(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


@dataclass(frozen=True)
class Section:
    """One entry of the list of contents. Its parts are shown in this order, and an empty section is left out."""

    title: str
    paragraphs: Sequence[str] = ()
    commands: Sequence[str] = ()  # to be copied
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()
    terms: Mapping[str, str] = field(default_factory=dict)  # names, each with its meaning or value
    misses: Sequence[Miss] = ()
    notes: Sequence[str] = ()
    listings: Mapping[str, str] = field(default_factory=dict)  # commands and files, each folded under its name

    @property
    def is_empty(self) -> bool:
        return not any(value for name, value in vars(self).items() if name != "title")


@dataclass(frozen=True)
class Page:
    title: str
    verdicts: Sequence[Statement]
    sections: Sequence[Section]
    banner: str = ""  # a warning that holds for the whole page


def glossary(*names: str) -> Section:
    """Gives the section that explains these terms, or all of them."""
    return Section("Glossary", terms={name: TERMS[name] for name in names or TERMS})


def render(*pages: Page) -> str:
    """Gives one HTML document, with the pages one below the other."""
    environment = Environment(
        loader=PackageLoader("prefixbench.report", "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    return printable(environment.get_template("page.html.jinja").render(pages=pages))
