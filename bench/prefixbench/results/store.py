"""The run folder: written line by line, locked while in use, and safe to resume."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import IO, Self

import msgspec
from filelock import FileLock, Timeout

from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.files import replace_file
from prefixbench.core.messages import Json
from prefixbench.results.files import FILES, FORMAT_VERSION, SUPERSEDED, TEXT, lines_with_text, read_lines, read_meta
from prefixbench.results.integrity import damage
from prefixbench.results.lines import Checkpoint, Line, PassResult, Progress, Prompt, Record
from prefixbench.results.redaction import portable

SERVER_IDENTITY = {  # what must be as it was for a run to go on
    "engine": "engine",
    "model": "model",
    "version": "server version",
    "template": "chat template",
    "probe_tokens": "chat template or tokenizer",
    "context": "context",
    "precision": "precision",
}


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
        self.progress: dict[tuple[str, int], Progress] = {}  # of the arms that were interrupted between rounds
        self._files: dict[type[Line], IO[bytes]] = {}
        self._written: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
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
                self._resume(dict(read_meta(folder)))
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
        if next(lines_with_text(self.folder, Record), None):
            if earlier["format"] != FORMAT_VERSION:
                raise UserError(f"{self.folder} was measured by older rules, so it cannot go on: choose another --out.")
            for key, what in (("fingerprint", "config or workload"), ("hardware", "machine")):
                if earlier[key] != self.meta[key]:
                    raise UserError(f"{self.folder} holds a run with a different {what}: choose another --out.")
            self.meta = earlier
        self.finished = {(p.arm, p.repeat) for p in read_lines(self.folder, PassResult) if p.status != "failed"}
        self.finished -= damage(self.folder).keys()
        failed = {(p.arm, p.repeat) for p in read_lines(self.folder, PassResult)} - self.finished
        self.set_aside(lambda arm, repeat: (arm, repeat) in failed)
        self._keep_finished_rounds()

    def _keep_finished_rounds(self) -> None:
        """Cuts each interrupted arm back to its last checkpoint. One that has lost lines since starts again."""
        latest = {(each.arm, each.repeat): each for each in read_lines(self.folder, Checkpoint)}
        unfinished = {place: checkpoint for place, checkpoint in latest.items() if place not in self.finished}
        self._written.clear()

        def is_kept(line: Line) -> bool:
            place, name = (line.arm, line.repeat), FILES[type(line)]
            if place in self.finished:
                return True
            if place not in unfinished or self._written[place][name] >= unfinished[place].lines.get(name, 0):
                return False
            self._written[place][name] += 1
            return True

        self._rewrite(is_kept)
        whole = {place: each for place, each in unfinished.items() if self._written[place] == Counter(each.lines)}
        if len(whole) < len(unfinished):
            self.set_aside(lambda arm, repeat: (arm, repeat) in unfinished.keys() - whole.keys())
        self.progress = {place: Progress(checkpoint, [], []) for place, checkpoint in whole.items()}
        if not self.progress:
            return
        for record in read_lines(self.folder, Record):
            if (record.arm, record.repeat) in self.progress:
                self.progress[record.arm, record.repeat].records.append(record)
        for prompt in read_lines(self.folder, Prompt):
            if (prompt.arm, prompt.repeat) in self.progress:
                self.progress[prompt.arm, prompt.repeat].prompts.append(prompt)

    def set_aside(self, runs_again: Callable[[str, int], bool]) -> None:
        """Takes out the lines of what will run again from its start."""
        for place in [place for place in self._written if runs_again(*place)]:
            del self._written[place]
        self._rewrite(lambda line: not runs_again(line.arm, line.repeat))

    def _rewrite(self, is_kept: Callable[[Line], bool]) -> None:
        """Moves all other lines to `superseded`. Nothing is deleted."""
        self._close_files()
        for kind, name in FILES.items():
            path, kept, dropped = self.folder / name, bytearray(), bytearray()
            for line, text in lines_with_text(self.folder, kind):
                (kept if is_kept(line) else dropped).extend(text.rstrip() + b"\n")
            if dropped:
                (path.parent / SUPERSEDED).mkdir(exist_ok=True)
                with (path.parent / SUPERSEDED / path.name).open("ab") as file:
                    file.write(dropped)
            if path.exists():
                replace_file(path, bytes(kept))

    def add(self, line: Line) -> None:
        kind, place = type(line), (line.arm, line.repeat)
        self._written[place][FILES[kind]] += 1
        if isinstance(line, PassResult | Checkpoint):
            line.lines = dict(self._written[place])
        if kind not in self._files:
            self._files[kind] = (self.folder / FILES[kind]).open("ab", buffering=0)
        data = msgspec.json.encode(line) + b"\n"
        while data:  # on a full disk, a write first falls short, and only the next one fails
            data = data[self._files[kind].write(data) :]
        if isinstance(line, PassResult):
            self.finished.add(place)
        if self._watch:
            self._watch(line)

    def describe_server(self, name: str, description: Json) -> None:
        description = portable(description)
        earlier = self.meta["servers"].get(name)
        for key, what in SERVER_IDENTITY.items():
            if (self.finished or self.progress) and earlier and earlier.get(key) != description.get(key):
                raise UserError(f"{self.folder} was measured with another {what}: choose another --out.")
        self.meta["servers"][name] = description
        self.save_meta()

    def save_meta(self) -> None:
        replace_file(
            self.folder / "run.json", json.dumps(self.meta, indent=2, ensure_ascii=False, default=str).encode() + b"\n"
        )
