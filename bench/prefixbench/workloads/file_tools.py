"""The live agent's tools. They see only what lies under one folder, and are bounded in time and size."""

import inspect
import os
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

import regex
from pydantic import ValidationError, validate_call

from prefixbench.core.messages import Json

MOST_CHARS = 10_000
MOST_MATCHES = 100
MOST_LINE_CHARS = 200
MOST_FILE_BYTES = 16 << 20
MOST_PATTERN_CHARS = 1000
TIME_LIMIT_S = 5
_HUGE_REPEAT = regex.compile(r"\{\d*,?\d{3,}|\d\}[^{]*\{[^{]*\{")  # such a pattern is expanded when compiled


class FileTools:
    def __init__(self, root: Path, most_chars: int = MOST_CHARS) -> None:
        self._root, self._most_chars = root.resolve(), most_chars
        self._deadline = 0.0

    def call(self, name: str, arguments: Json) -> Json:
        """A failure is a result too, for the model to read. Unknown arguments are dropped."""
        if name not in ("read_file", "find", "grep"):
            return {"error": f"There is no tool {name}.", "success": False}
        tool = getattr(self, name)
        known = {key: value for key, value in arguments.items() if key in inspect.signature(tool).parameters}
        self._deadline = time.monotonic() + TIME_LIMIT_S
        try:
            return {**validate_call(tool)(**{k: v for k, v in known.items() if v is not None}), "success": True}
        except ValidationError as error:
            problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
        except TimeoutError:
            problem = f"It took more than {TIME_LIMIT_S} s. Narrow the search"
        except OSError as error:
            problem = error.strerror or "It cannot be read"
        except RuntimeError:  # Path.resolve on a loop of links
            problem = "The path cannot be resolved"
        except (ValueError, regex.error) as error:
            problem = str(error)
        return {"error": f"{problem}.", "success": False}

    def _inside(self, path: str | Path) -> Path:
        resolved = (self._root / path).resolve()
        if not resolved.is_relative_to(self._root):
            raise ValueError("The path is outside the root folder")
        return resolved

    def _lines(self, path: Path) -> list[str]:
        if not path.is_file():
            raise ValueError("There is no such file")
        if path.stat().st_size > MOST_FILE_BYTES:
            raise ValueError(f"The file is larger than {MOST_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise ValueError("It is not a text file")
        return text.removesuffix("\n").split("\n")

    def _files(self, directory: str) -> Iterator[Path]:
        if not (top := self._inside(directory)).is_dir():
            raise ValueError("There is no such directory")
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
            for path in (Path(folder) / name for name in ["", *sorted(names)]):
                self._time_left_s()
                if not path.name.startswith(".") and path.is_file() and path.resolve().is_relative_to(self._root):
                    yield path

    def _time_left_s(self) -> float:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left_s

    def _name(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self._root)).decode(errors="replace")

    def _bounded(self, matches: Iterator[Any]) -> Json:
        kept: list[Any] = []
        room = self._most_chars
        for match in islice(matches, MOST_MATCHES + 1):
            if (room := room - len(str(match))) < 0 or len(kept) == MOST_MATCHES:
                return {"matches": kept, "count": len(kept), "truncated": True}
            kept.append(match)
        return {"matches": kept, "count": len(kept), "truncated": False}

    def read_file(self, file_path: str, offset: int = 0, size: int = -1) -> Json:
        lines = self._lines(self._inside(file_path))
        content = "\n".join(lines[max(0, offset) :][: size if size >= 0 else None])
        cut = len(content) > self._most_chars
        return {"path": file_path, "content": content[: self._most_chars], "total_lines": len(lines), "truncated": cut}

    def find(self, pattern: str, directory: str = ".") -> Json:
        glob = pattern[:MOST_PATTERN_CHARS].removeprefix("**/")
        names = map(self._name, self._files(directory))
        return self._bounded(name for name in names if fnmatch(name if "/" in glob else Path(name).name, glob))

    def grep(self, pattern: str, file_path: str = "", directory: str = ".") -> Json:
        if len(pattern) > MOST_PATTERN_CHARS or _HUGE_REPEAT.search(pattern):
            raise ValueError("The pattern is too large")
        compiled = regex.compile(pattern, regex.IGNORECASE)

        def hits() -> Iterator[Json]:
            for path in [self._inside(file_path)] if file_path else self._files(directory):
                try:
                    lines = self._lines(path)
                except (ValueError, PermissionError):
                    if file_path:
                        raise
                    continue
                for number, line in enumerate(lines, 1):
                    if compiled.search(line, timeout=self._time_left_s()):
                        yield {"file": self._name(path), "line_num": number, "line": line.strip()[:MOST_LINE_CHARS]}

        return self._bounded(hits())
