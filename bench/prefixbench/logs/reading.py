"""The JSON values of a file, one line at a time where it has lines."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import Any

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.logs.compression import DAMAGE, opened
from prefixbench.logs.look_alikes import USE_RECORD

MAX_VALUE_BYTES = 512 << 20
MOST_NAMED_LINES = 20
OPENS_JSON = re.compile(rb'\s*(\{|\[\s*($|[\[\]{"]))')
# No single document has a closing bracket and then an opening one with no comma between them.
BETWEEN_DOCUMENTS = re.compile(rb"[\]}]\s*\n(?=[\[{])|\n[\]}](?=[\[{])")
SURROGATES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)", re.IGNORECASE)


class BadLines:
    """Names the lines of one file that are left out, and counts them past a point."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self._path, self._note, self.count = path, note, 0
        self.first: str | None = None

    def add(self, place: str, cause: object) -> None:
        self.count += 1
        self.first = self.first or f"{place}: {cause}"
        if self.count <= MOST_NAMED_LINES:
            self._note(f"{self._path}, {place} is left out: {cause}.")

    def close(self) -> None:
        if self.count > MOST_NAMED_LINES:
            self._note(f"{self._path}: {self.count - MOST_NAMED_LINES:,} more lines are left out.")


def values(path: Path, bad: BadLines) -> Iterator[tuple[str, Any]]:
    """Gives each value with its place. A file has indented documents, or one on each line, and may be compressed."""
    try:
        with opened(path) as file:
            yield from _values(path, file, bad)
    except DAMAGE as error:  # in one document, which is then lost whole
        raise UserError(f"{path} is cut off or damaged, and cannot be decompressed ({error}).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _raw_lines(file: io.BufferedIOBase, bad: BadLines) -> Iterator[bytes]:
    try:
        yield from iter(lambda: file.readline(MAX_VALUE_BYTES), b"")
    except DAMAGE as error:
        bad.add("its end", f"the compressed data is cut off or damaged ({error})")


def _lines(path: Path, file: io.BufferedIOBase, bad: BadLines) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(_raw_lines(file, bad), 1):
        if len(line) == MAX_VALUE_BYTES:
            raise UserError(f"{path}, line {number} is longer than {MAX_VALUE_BYTES >> 20} MiB: split the file.")
        if number <= 3 and line.startswith((b"SQLite format", b"# aider chat", b"TO LLM ")):
            raise UserError(f"{path} is an agent's own database or chat history: {USE_RECORD}.")
        if number == 1 and (line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line[:4]):
            raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.")
        if not (line := line.removeprefix(codecs.BOM_UTF8)).isspace() and line:
            yield number, line


def _parsed(data: bytes) -> tuple[Any, str | None]:
    try:
        return msgspec.json.decode(data), None
    except RecursionError:
        return None, "it is nested too deeply"
    except UnicodeDecodeError:
        return None, "it is not UTF-8 text"
    except ValueError as error:
        # JavaScript leaves half a character when it cuts a string. Encoders send the replacement character for it.
        mended = SURROGATES.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], data)
        if mended != data:
            return _parsed(mended)
        return None, "it is cut off" if "truncated" in str(error) else str(error).replace(
            "JSON is malformed", "bad JSON"
        )


def _is_banner(line: bytes) -> bool:
    """Tells text that a program printed above its log from JSON, and from JSON that has lost its start."""
    ends_like_json = b'"' in line and line.rstrip().endswith((b"}", b"]", b'",'))
    return not OPENS_JSON.match(line) and not ends_like_json


def _documents(path: Path, data: bytes, line: int, bad: BadLines) -> Iterator[tuple[str, Any]]:
    """Gives the values of one indented document or of several in a row, as `jq .` writes them."""
    if len(data) >= MAX_VALUE_BYTES:
        raise UserError(f"{path} is one document of more than {MAX_VALUE_BYTES >> 20} MiB: save it as JSON Lines.")
    value, problem = _parsed(data)
    if not problem:
        yield f"line {line}", value
        return
    ends = [found.end() for found in BETWEEN_DOCUMENTS.finditer(data)]
    for start, end in pairwise([0, *ends, len(data)]):
        document = data[start:end]
        value, problem = _parsed(document)
        if not problem:
            yield f"line {line}", value
        elif start:
            bad.add(f"line {line}", problem)
        else:
            offset = int(problem.rpartition("byte ")[2].rstrip(")")) if "(byte " in problem else end - 1
            line += document.count(b"\n", 0, offset)
            raise UserError(f"{path}, line {line} is not JSON or JSON Lines: {problem}.")
        line += document.count(b"\n")


def _values(path: Path, file: io.BufferedIOBase, bad: BadLines) -> Iterator[tuple[str, Any]]:
    lines = dropwhile(lambda numbered: _is_banner(numbered[1]), _lines(path, file, bad))
    head = [line for _, line in zip(range(3), lines, strict=False)]
    # In an indented document, or an array with an item on each line, no line near the top is a whole object.
    opens_array = head and head[0][1].strip() == b"["
    if head and (opens_array or not any(line[:1] in b"{[" and not _parsed(line)[1] for _, line in head)):
        data = b"".join(line for _, line in head) + file.read(MAX_VALUE_BYTES)
        yield from _documents(path, data, head[-1][0] - len(head) + 1, bad)
        return
    for number, line_bytes in chain(head, lines):
        value, problem = _parsed(line_bytes)
        if problem:
            bad.add(f"line {number}", problem)
        else:
            yield f"line {number}", value
