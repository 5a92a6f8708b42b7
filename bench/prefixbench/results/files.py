"""The files of a run folder, and how they are read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.results.ledger_lines import Entry, Excerpt
from prefixbench.results.lines import (
    Checkpoint,
    Event,
    FactScore,
    Failure,
    Line,
    PassResult,
    Prompt,
    Record,
    Scrape,
    TaskOutput,
    TaskScore,
    TextScore,
    Trajectory,
)
from prefixbench.results.meta import RunMeta

FORMAT_VERSION = 2  # in format 1, a replay paid for each scripted reply, and arms never took turns
TEXT = "text"  # the one folder that holds prompts, which only its owner can read
FILES: dict[type[Line], str] = {
    Record: "requests.jsonl",
    Event: "events.jsonl",
    FactScore: "facts.jsonl",
    TextScore: "text_kept.jsonl",
    TaskScore: "tasks.jsonl",
    Scrape: "metrics.jsonl",
    Entry: "ledger.jsonl",
    Prompt: f"{TEXT}/prompts.jsonl",
    Excerpt: f"{TEXT}/excerpts.jsonl",
    Failure: f"{TEXT}/failures.jsonl",
    TaskOutput: f"{TEXT}/task_output.jsonl",
    Trajectory: f"{TEXT}/trajectories.jsonl",
    Checkpoint: "rounds.jsonl",
    PassResult: "arms.jsonl",
}
SUPERSEDED = "superseded"
# What stands in for the fields that format 1 lacks.
_FORMAT_1_ARM = {"fresh_repeats": False, "is_control": False, "mends_agent": False}
_FORMAT_1_SERVER = {"has_windows": True}
L = TypeVar("L", bound=Line)


def read_meta(folder: Path) -> RunMeta:
    """Reads run.json of any format up to ours, and gives it with all of today's fields."""
    path = folder / "run.json"
    try:
        meta = json.loads(path.read_bytes())
        found = int(meta["format"])
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{folder} is not a run folder: it has no run.json.") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise UserError(f"{path} is damaged, or was not written by prefixbench.") from None
    if found > FORMAT_VERSION:
        raise UserError(f"{folder} has format {found}, but this prefixbench reads up to {FORMAT_VERSION}: upgrade it.")
    if found == 1:
        _add_defaults(meta.get("arms"), _FORMAT_1_ARM)
        _add_defaults(meta.get("servers"), _FORMAT_1_SERVER)
    try:
        msgspec.convert(meta, RunMeta)  # only as a check, since its copy lacks the fields that have no type
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged ({error}): restore it from a copy.") from None
    return cast(RunMeta, meta)


def _add_defaults(by_name: object, defaults: dict[str, bool]) -> None:
    """Fills in each arm or server. What has the wrong shape is left for the check to name."""
    if not isinstance(by_name, dict):
        return
    for name, fields in by_name.items():
        if isinstance(fields, dict):
            by_name[name] = defaults | fields


def lines_with_text(folder: Path, kind: type[L]) -> Iterator[tuple[L, bytes]]:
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
    return [line for line, _ in lines_with_text(folder, kind)]
