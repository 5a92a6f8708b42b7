"""The JSON values of a file, one line at a time where it has lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from prefixbench.errors import UserError

MAX_VALUE_BYTES = 512 << 20
MOST_NAMED_LINES = 20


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
    """Each value with its place. A file is one JSON document, or has one on each line; either may be gzipped."""
    try:
        with io.BufferedReader(io.FileIO(path), 1 << 20) as raw:
            file: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            yield from _values(path, file, bad)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        bad.add("its end", f"the gzip data is cut off or damaged ({error})")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _lines(path: Path, file: io.BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_VALUE_BYTES), b""), 1):
        if len(line) == MAX_VALUE_BYTES:
            raise UserError(f"{path}, line {number} is longer than {MAX_VALUE_BYTES >> 20} MiB: split the file.")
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
        return None, "it is cut off" if "truncated" in str(error) else str(error).replace(
            "JSON is malformed", "bad JSON"
        )


def _values(path: Path, file: io.BufferedIOBase, bad: BadLines) -> Iterator[tuple[str, Any]]:
    lines = _lines(path, file)
    head = [line for _, line in zip(range(3), lines, strict=False)]
    # In an indented document, or an array with an item on each line, no line near the top is a whole object.
    opens_array = head and head[0][1].strip() == b"["
    if head and (opens_array or not any(line[:1] in b"{[" and not _parsed(line)[1] for _, line in head)):
        data = b"".join(line for _, line in head) + file.read(MAX_VALUE_BYTES)
        if len(data) >= MAX_VALUE_BYTES:
            raise UserError(f"{path} is one document of more than {MAX_VALUE_BYTES >> 20} MiB: save it as JSON Lines.")
        value, problem = _parsed(data)
        if problem:
            offset = int(problem.rpartition("byte ")[2].rstrip(")")) if "(byte " in problem else len(data) - 1
            line = head[-1][0] - len(head) + data.count(b"\n", 0, offset) + 1
            raise UserError(f"{path}, line {line} is not JSON or JSON Lines: {problem}.")
        yield f"line {head[0][0]}", value
        return
    for number, line_bytes in chain(head, lines):
        value, problem = _parsed(line_bytes)
        if problem:
            bad.add(f"line {number}", problem)
        else:
            yield f"line {number}", value
