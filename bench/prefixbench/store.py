"""The run folder: written line by line, locked while in use, and safe to resume."""

import hashlib
import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import IO, Self, TypeVar

import msgspec
from filelock import FileLock, Timeout

from prefixbench import hardware
from prefixbench.chat import Json
from prefixbench.errors import UserError
from prefixbench.files import replace_file
from prefixbench.ledger_lines import Entry, Excerpt
from prefixbench.records import (
    Event,
    FactScore,
    Failure,
    Line,
    Pass,
    Prompt,
    Record,
    Scrape,
    Trajectory,
)
from prefixbench.redaction import portable

FORMAT_VERSION = 1
TEXT = "text"  # the one folder that holds prompts, which only its owner can read
FILES: dict[type[Line], str] = {
    Record: "requests.jsonl",
    Event: "events.jsonl",
    FactScore: "facts.jsonl",
    Scrape: "metrics.jsonl",
    Entry: "ledger.jsonl",
    Prompt: f"{TEXT}/prompts.jsonl",
    Excerpt: f"{TEXT}/excerpts.jsonl",
    Failure: f"{TEXT}/failures.jsonl",
    Trajectory: f"{TEXT}/trajectories.jsonl",
    Pass: "arms.jsonl",
}
SUPERSEDED = "superseded"
L = TypeVar("L", bound=Line)


def read_meta(folder: Path) -> Json:
    path = folder / "run.json"
    try:
        meta = json.loads(path.read_bytes())
        found = int(meta["format"])
    except FileNotFoundError:
        raise UserError(f"{folder} is not a run folder: it has no run.json.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by prefixbench.") from None
    if found > FORMAT_VERSION:
        raise UserError(f"{folder} has format {found}, but this prefixbench reads up to {FORMAT_VERSION}: upgrade it.")
    return dict(meta)


def _lines(folder: Path, kind: type[L]) -> Iterator[tuple[L, bytes]]:
    path, decoder = folder / FILES[kind], msgspec.json.Decoder(kind)
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            line = line.removeprefix(b"\xef\xbb\xbf")
            try:
                if line.strip():
                    yield decoder.decode(line), line
            except ValueError as error:
                # A killed run can leave its last line unfinished. That line's arm has not ended either.
                if line.endswith(b"\n"):
                    raise UserError(f"{path}, line {number} is damaged: {error}.") from None


def read_lines(folder: Path, kind: type[L]) -> list[L]:
    return [line for line, _ in _lines(folder, kind)]


class Store:
    """Opens a folder for the experiment that `identity` describes, and for no other."""

    def __init__(self, folder: Path, identity: object, meta: Json, watch: Callable[[Line], None] | None = None) -> None:
        self.folder, self._watch = folder, watch
        fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
        self.meta: Json = {
            "format": FORMAT_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "fingerprint": fingerprint[:20],
            "versions": {"prefixbench": version("prefixbench"), "python": python_version()},
            "hardware": hardware.describe(),
            "servers": {},
            **meta,
        }
        self.finished: set[tuple[str, int]] = set()
        self._files: dict[type[Line], IO[bytes]] = {}
        self._lock = FileLock(folder / ".lock")

    def __enter__(self) -> Self:
        folder = self.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "run.json").exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
                raise UserError(f"{folder} holds other files: give --out an empty or new folder.")
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is writing to {folder}: wait for it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {folder} ({error.strerror}): choose another --out.") from None
        try:
            if (folder / "run.json").exists():
                self._resume(read_meta(folder))
            self.save_meta()
            (folder / TEXT).mkdir(0o700, exist_ok=True)
            (folder / FILES[Record]).touch()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close_files()
        self._lock.release()

    def _close_files(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _resume(self, earlier: Json) -> None:
        if next(_lines(self.folder, Record), None):
            for key, what in (("fingerprint", "config or workload"), ("hardware", "machine")):
                if earlier[key] != self.meta[key]:
                    raise UserError(f"{self.folder} holds a run with a different {what}: choose another --out.")
            self.meta = earlier
        self.finished = {(p.arm, p.repeat) for p in read_lines(self.folder, Pass) if p.status != "failed"}
        self.set_aside(lambda arm, repeat: (arm, repeat) not in self.finished)

    def set_aside(self, runs_again: Callable[[str, int], bool]) -> None:
        """Moves the lines of what will run again from a cold start to `superseded`. Nothing is deleted."""
        self._close_files()
        for kind, name in FILES.items():
            path, kept, dropped = self.folder / name, bytearray(), bytearray()
            for line, text in _lines(self.folder, kind):
                (dropped if runs_again(line.arm, line.repeat) else kept).extend(text.rstrip() + b"\n")
            if dropped:
                (path.parent / SUPERSEDED).mkdir(exist_ok=True)
                with (path.parent / SUPERSEDED / path.name).open("ab") as file:
                    file.write(dropped)
            if path.exists():
                replace_file(path, bytes(kept))

    def add(self, line: Line) -> None:
        kind = type(line)
        if kind not in self._files:
            self._files[kind] = (self.folder / FILES[kind]).open("ab", buffering=0)
        self._files[kind].write(msgspec.json.encode(line) + b"\n")
        if isinstance(line, Pass):
            self.finished.add((line.arm, line.repeat))
        if self._watch:
            self._watch(line)

    def describe_server(self, name: str, description: Json) -> None:
        description = portable(description)
        earlier = self.meta["servers"].get(name)
        if self.finished and earlier and any(earlier[key] != description[key] for key in ("model", "version")):
            raise UserError(f"{self.folder} was measured on another server version or model: choose another --out.")
        self.meta["servers"][name] = description
        self.save_meta()

    def save_meta(self) -> None:
        replace_file(
            self.folder / "run.json", json.dumps(self.meta, indent=2, ensure_ascii=False, default=str).encode() + b"\n"
        )
