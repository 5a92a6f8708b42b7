"""Deterministic reduction of one tool output, by its kind. Each takes time linear in its input."""

import json
import re
from collections.abc import Callable, Iterable
from enum import StrEnum, auto
from html.parser import HTMLParser
from typing import Any

EDGE_LINES = 10
PREVIEW_CHARS = 120
JSON_PREVIEW_CHARS = 220
JSON_ITEMS = 8
JSON_DEPTH = 2
FILES_KEPT = 8
SNIFFED_LINES = 200
CODE_SUFFIXES = (".py", ".js", ".ts", ".tsx", ".jsx", ".go", ".rs", ".java", ".c", ".h", ".cpp", ".rb", ".sh")
KEPT_ATTRIBUTES = ("href", "src", "alt", "title", "name", "role", "target", "rel", "aria-label")

_BLOB = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=\r\n]{512,}")
_HTML = re.compile(r"\s*<(?:!doctype html|html|head|body|div)\b", re.IGNORECASE)
_HIT = re.compile(r"([^\s:]*[./][^\s:]*):\d+[:-]")
_LOG = re.compile(r"\b(?:INFO|DEBUG|WARN(?:ING)?|ERROR|FATAL|PASSED|FAILED)\b|\d\d:\d\d:\d\d")
_ALERT = re.compile(r"error|warn|fail|fatal|panic|exception|traceback|todo|fixme|^\s+(?:at |File \")", re.IGNORECASE)
_IMPORT = re.compile(r"\s*(?:import |from \S+ import |#include|use |package )")
_SIGNATURE = re.compile(r"\s*(?:(?:export|pub|async|public|static) )*(?:def|class|function|func|fn|interface|struct) ")
_OUTLINE = re.compile(r"#{1,6} |\s*(?:[-*+]|\d+\.) ")
_NUMBERED = re.compile(r"\s*\d+[\t:|→]")


class OutputKind(StrEnum):
    BLOB = auto()
    JSON = auto()
    CODE = auto()
    LOG = auto()
    MARKDOWN = auto()
    HTML = auto()
    DIFF = auto()
    SEARCH = auto()
    PLAIN = auto()


def classify(text: str, path: str = "") -> OutputKind:
    lines = [line[:300] for line in text.split("\n", SNIFFED_LINES)[:SNIFFED_LINES] if line.strip()]

    def share(matches: Callable[[str], object]) -> float:
        return sum(1 for line in lines if matches(line)) / max(1, len(lines))

    if _BLOB.fullmatch(text.strip()):
        return OutputKind.BLOB
    if _parsed(text) is not None:
        return OutputKind.JSON
    by_suffix: dict[OutputKind, tuple[str, ...]] = {
        OutputKind.CODE: CODE_SUFFIXES,
        OutputKind.LOG: (".log",),
        OutputKind.MARKDOWN: (".md",),
        OutputKind.HTML: (".html", ".htm"),
    }
    by_content = {
        OutputKind.HTML: _HTML.match(text),
        OutputKind.DIFF: share(lambda line: line.startswith("@@ ")) and share(lambda line: line.startswith("+++ ")),
        OutputKind.SEARCH: share(_HIT.match) > 0.6,
        OutputKind.LOG: share(_LOG.search) > 0.3,
        OutputKind.CODE: share(_SIGNATURE.match) + share(_IMPORT.match) > 0.05,
        OutputKind.MARKDOWN: share(lambda line: line.startswith("#")) and share(_OUTLINE.match) > 0.1,
    }
    named = [kind for kind, suffixes in by_suffix.items() if path.endswith(suffixes)]
    found = [kind for kind, matches in by_content.items() if matches]
    about_files = [kind for kind in found if kind in (OutputKind.DIFF, OutputKind.SEARCH)]  # whatever their suffix
    candidates = [*about_files, *named, *found]
    return candidates[0] if candidates else OutputKind.PLAIN


def reduced(text: str, target_chars: int, path: str = "") -> str:
    """The target decides how far to go, but does not cap the result."""
    kind = classify(text, path)
    if kind == OutputKind.BLOB:
        return f"[{len(text)} characters of encoded data, starting {text[:96]}]"
    if kind == OutputKind.JSON:
        return _json(text, max(700, int(0.8 * target_chars)) if target_chars >= 700 else target_chars)
    if kind == OutputKind.HTML:
        text = _slim_html(text)
        if len(text) <= target_chars:
            return text
    lines = text.split("\n")
    if kind == OutputKind.CODE and len(lines) <= 160 and len(text) <= 9000 and all(map(_NUMBERED.match, lines[:3])):
        return text  # an excerpt that the model chose
    return _keep(lines, _CHOOSERS.get(kind, _edges)(lines))


def head_and_tail(text: str, head_chars: int, tail_chars: int) -> str:
    cut = len(text) - head_chars - tail_chars
    return text if cut <= 0 else f"{text[:head_chars]}\n[{cut} characters cut]\n{text[len(text) - tail_chars :]}"


def _keep(lines: list[str], chosen: Iterable[int]) -> str:
    kept, expected = [], 0
    for index in [*sorted({index for index in chosen if 0 <= index < len(lines)}), len(lines)]:
        if index > expected:
            kept.append(f"[{index - expected} lines cut]" if index - expected > 1 else "[…]")
        if index < len(lines):
            line = lines[index]
            kept.append(line if len(line) <= 2 * PREVIEW_CHARS else f"{line[:PREVIEW_CHARS]}…{line[-PREVIEW_CHARS:]}")
        expected = index + 1
    return "\n".join(kept)


def _matching(lines: list[str], matches: Callable[[str], object], most: int) -> list[int]:
    return [index for index, line in enumerate(lines) if matches(line[:300])][:most]


def _edges(lines: list[str], count: int = EDGE_LINES) -> list[int]:
    return [*range(count), *range(len(lines) - count, len(lines))]


def _log(lines: list[str]) -> list[int]:
    chosen = _edges(lines, 6)
    for alert in _matching(lines, _ALERT.search, 32):
        chosen.append(alert)
        for index in range(alert + 1, min(alert + 4, len(lines))):
            if not lines[index][:1].isspace():
                break
            chosen.append(index)
    return chosen


def _code(lines: list[str]) -> list[int]:
    outline = _matching(lines, _IMPORT.match, 8) + _matching(lines, _SIGNATURE.match, 16)
    return outline + _matching(lines, _ALERT.search, 8) if outline else _edges(lines)


def _markdown(lines: list[str]) -> list[int]:
    return [*range(6), *_matching(lines, _OUTLINE.match, 24)]


def _search(lines: list[str]) -> list[int]:
    files: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        if hit := _HIT.match(line[:300]):
            files.setdefault(hit[1], []).append(index)
    chosen = []
    for hits in sorted(files.values(), key=len, reverse=True)[:FILES_KEPT]:
        ranked = sorted(hits[1:-1], key=lambda i: not (_ALERT.search(lines[i]) or "def " in lines[i]))
        chosen += [hits[0], hits[-1], *ranked[:2]]
    return chosen


def _diff(lines: list[str]) -> list[int]:
    files: list[list[int]] = []
    for index, line in enumerate(lines):
        if line.startswith("+++ "):
            files.append([index])
        elif files and line.startswith(("+", "-")) and not line.startswith("--- "):
            files[-1].append(index)
    for header, *changes in files:
        added = sum(lines[index][0] == "+" for index in changes)
        lines[header] += f" (+{added} -{len(changes) - added})"
    return [index for file in sorted(files, key=len, reverse=True)[:FILES_KEPT] for index in file[:5]]


_CHOOSERS: dict[OutputKind, Callable[[list[str]], list[int]]] = {
    OutputKind.LOG: _log,
    OutputKind.CODE: _code,
    OutputKind.MARKDOWN: _markdown,
    OutputKind.SEARCH: _search,
    OutputKind.DIFF: _diff,
}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None


def _json(text: str, target_chars: int) -> str:
    value = _parsed(text)
    compact = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    if len(compact) <= target_chars:
        return compact
    return json.dumps(_outline(value, 0), separators=(",", ":"), ensure_ascii=False)


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, str) and len(value) > JSON_PREVIEW_CHARS:
        return f"{value[:JSON_PREVIEW_CHARS]}… ({len(value)} characters)"
    if not isinstance(value, dict | list):
        return value
    if depth > JSON_DEPTH:
        return f"({len(value)} {'keys' if isinstance(value, dict) else 'items'})"
    more = len(value) - JSON_ITEMS
    if isinstance(value, dict):
        kept = {key: _outline(item, depth + 1) for key, item in list(value.items())[:JSON_ITEMS]}
        return kept | ({"…": f"{more} more keys"} if more > 0 else {})
    if more > 0:  # three from the front, two from the middle and three from the back
        middle = len(value) // 2
        value = [*value[:3], *value[middle - 1 : middle + 1], *value[-3:], f"… {more} more items"]
    return [_outline(item, depth + 1) for item in value]


class _Slimmer(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag not in ("script", "style"):
            kept = "".join(f' {name}="{value}"' for name, value in attrs if name in KEPT_ATTRIBUTES)
            self.pieces.append(f"<{tag}{kept}>")

    def handle_endtag(self, tag: str) -> None:
        if tag not in ("script", "style"):
            self.pieces.append(f"</{tag}>")

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.pieces.append(data)


def _slim_html(text: str) -> str:
    slimmer = _Slimmer()
    # Not closed: the parser's recovery from an unfinished tag takes quadratic time.
    slimmer.feed(text)
    return "\n".join(line for line in ("".join(slimmer.pieces) + slimmer.rawdata).split("\n") if line.strip())
