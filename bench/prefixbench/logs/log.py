"""From a file, folder or glob to the calls that it records. The format is recognised from the content."""

import glob
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from prefixbench.core.engine_names import ENGINE_NAMES
from prefixbench.core.errors import UserError, several, unknown
from prefixbench.core.messages import Json
from prefixbench.logs.atif import Atif
from prefixbench.logs.base import FAILED, Format, Log
from prefixbench.logs.claude_code import ClaudeCode
from prefixbench.logs.codex import Codex
from prefixbench.logs.look_alikes import USE_RECORD, agents_own_file, unknown_format
from prefixbench.logs.mlperf import MessageLines
from prefixbench.logs.openai import OpenAi
from prefixbench.logs.pi import Pi
from prefixbench.logs.reading import BadLines, values
from prefixbench.logs.repeats import drop_repeated_calls, without_copies
from prefixbench.logs.sharegpt import ShareGpt
from prefixbench.logs.threads import thread

FORMATS: tuple[type[Format], ...] = (Atif, ClaudeCode, Codex, Pi, ShareGpt, OpenAi, MessageLines)
SUFFIXES = {".json", ".jsonl", ".ndjson", ".traj", ".log", ".gz", ".zst"}
MOST_UNCLAIMED = 1000  # values to look at before giving up on a file
BANNER_KEYS = {"level", "msg", "logger", "banner", "version"}  # of a JSON line that a program prints as it starts


def read_log(path: str | Path, server: str | None = None, template: str | None = None) -> Log:
    """Reads the calls of a log.

    `server` names the engine for a log that does not, and `template` is the text of its chat template. Together they
    decide how a Responses or Messages request becomes chat messages.
    """
    if server is not None and server not in ENGINE_NAMES:
        raise unknown("server", server, ENGINE_NAMES)
    log = Log(server, template)
    files = without_copies(_files(path, log), log)
    for file in files:
        try:
            _read_file(file, log)
        except UserError as error:
            if len(files) == 1:
                raise
            log.left_out.files += 1
            log.notes.append(f"{error} The file is left out.")
    if not log.calls:
        raise UserError(f"{path} holds no model call. {' '.join(log.notes[:3])}".strip())
    drop_repeated_calls(log)
    if all(call.sent_s is not None for call in log.calls):
        log.calls.sort(key=lambda call: call.sent_s or 0)
    thread(log.calls, log)
    log.notes += [f"{sentence} ({several(count, 'time')})." for sentence, count in log.counts.items() if count]
    return log


def _files(given: str | Path, log: Log) -> list[Path]:
    path = Path(given).expanduser()
    if (path / "run.json").is_file():
        if not (path := path / "text" / "trajectories.jsonl").is_file():
            raise UserError(f"{given} is a run folder with no trajectory: only `prefixbench agent` saves one.")
        return [path]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(f"{given} does not exist: give a log file, a folder or a glob.")
    inside = [file for match in matches if match.is_dir() for file in sorted(match.rglob("*")) if file.is_file()]
    if others := [file.name for file in inside if file.suffix.lower() not in SUFFIXES]:
        log.notes.append(f"Not named like a log, so not read: {several(len(others), 'file')}, such as {others[0]}.")
    logs = [file for file in inside if file.suffix.lower() in SUFFIXES]
    return list(dict.fromkeys([*(match for match in matches if not match.is_dir()), *logs]))


def _objects(path: Path, bad: BadLines) -> Iterator[tuple[str, Json]]:
    def unpacked(place: str, value: Any, may_nest: bool) -> Iterator[tuple[str, Json]]:
        if isinstance(value, dict):
            yield place, value
        elif not (isinstance(value, list) and value and isinstance(value[0], dict | list)):
            bad.add(place, "it is not a JSON object")
        elif isinstance(value[0], dict) and "role" in value[0] and "conversation_id" not in value[0]:
            yield place, {"traj": value}
        elif may_nest:
            for number, item in enumerate(value, 1):
                yield from unpacked(f"{place}, item {number}", item, may_nest=False)
        else:
            bad.add(place, "it is not a JSON object")

    for place, value in values(path, bad):
        yield from unpacked(place, value, may_nest=True)


def _read_file(path: Path, log: Log) -> None:
    reader, calls_before, failed_before = None, len(log.calls), log.counts[FAILED]
    pending: list[tuple[str, Json]] = []
    with closing(BadLines(path, log.notes.append)) as bad:
        for place, value in _objects(path, bad):
            pending.append((place, value))
            if not reader and (cause := agents_own_file(value)):
                raise UserError(f"{path} cannot be imported: {cause}.")
            if not reader and (kind := next((kind for kind in FORMATS if kind.claims(value)), None)):
                reader = kind(log, path.name.partition(".json")[0].removesuffix(".traj"))
                pending[:-1] = [each for each in pending[:-1] if not _is_banner(each[1])]
            if reader:
                _feed(reader, pending, bad)
            elif len(pending) >= MOST_UNCLAIMED:
                break
    log.left_out.lines += bad.count
    if reader:
        reader.finish()
    elif pending:
        cause = unknown_format([value for _, value in pending[:5]])
        raise UserError(f"{path}, {pending[0][0]} cannot be imported: {cause}.")
    if len(log.calls) == calls_before:
        if log.counts[FAILED] > failed_before:
            raise UserError(f"{path} holds no model call that the server answered: each request had failed.")
        raise UserError(f"{path} holds no model call" + (f" ({bad.first})." if bad.first else f": {USE_RECORD}."))


def _is_banner(value: Json) -> bool:
    is_flat = not any(isinstance(field, dict | list) for field in value.values())
    return is_flat and bool(value.keys() & BANNER_KEYS) and "uuid" not in value


def _feed(reader: Format, pending: list[tuple[str, Json]], bad: BadLines) -> None:
    for place, value in pending:
        try:
            reader.read(value)
        except KeyError as error:
            bad.add(place, f"it lacks the key {error}")
        except ValueError as error:
            bad.add(place, error)
        except (TypeError, AttributeError, IndexError, RecursionError):
            bad.add(place, "a field has the wrong type")
    pending.clear()
