"""The files of a run folder, and how they are read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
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
    TextScore,
    Trajectory,
)

FORMAT_VERSION = 2  # in format 1, a replay paid for each scripted reply, and arms never took turns
TEXT = "text"  # the one folder that holds prompts, which only its owner can read
FILES: dict[type[Line], str] = {
    Record: "requests.jsonl",
    Event: "events.jsonl",
    FactScore: "facts.jsonl",
    TextScore: "text_kept.jsonl",
    Scrape: "metrics.jsonl",
    Entry: "ledger.jsonl",
    Prompt: f"{TEXT}/prompts.jsonl",
    Excerpt: f"{TEXT}/excerpts.jsonl",
    Failure: f"{TEXT}/failures.jsonl",
    Trajectory: f"{TEXT}/trajectories.jsonl",
    Checkpoint: "rounds.jsonl",
    PassResult: "arms.jsonl",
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
