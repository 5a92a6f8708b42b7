"""Reads the timed requests of a run folder, or of a file that `check` wrote."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.engines.scheduling import Batching, batching_of
from prefixbench.engines.user_flags import UserFlags
from prefixbench.results.files import read_lines, read_meta
from prefixbench.results.lines import Record

MOST_CHECK_BYTES = 64 << 20
MOST_OVERLAPPING = 1000  # of one pass; each round of the fit replays them
Count = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]


class Timed(msgspec.Struct, frozen=True):
    """One request. If a count or time is unknown, the fit does without it."""

    prompt_tokens: Count | None = None
    cached_tokens: Count | None = None
    output_tokens: Count | None = None
    ttft_s: float | None = None
    total_s: float | None = None
    sent_s: float = 0.0


@dataclass(frozen=True)
class Measurements:
    engine: str
    model: str
    batching: Batching
    alone: list[Timed]
    overlapping: list[list[Timed]]  # the requests of each pass, in the order in which they were sent
    capacity_tokens: int | None = None


class _CheckFile(msgspec.Struct):
    prefixbench_check: Literal[1]
    engine: str | None = None
    model: str | None = None
    timings: list[Timed] = []


def read_measurements(path: Path) -> Measurements:
    path = path.expanduser()
    return _of_check(path) if path.is_file() else _of_run(path)


def _of_check(path: Path) -> Measurements:
    refusal = f"{path} is not a file that check wrote"
    if path.stat().st_size > MOST_CHECK_BYTES:
        raise UserError(f"{refusal}: it is larger than {MOST_CHECK_BYTES >> 20} MiB.")
    try:
        check = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_CheckFile)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{refusal} ({error}): give --fit a run folder, or the file of check --out.") from None
    return Measurements(check.engine or "openai", check.model or "a model", Batching(), check.timings, [])


def _of_run(folder: Path) -> Measurements:
    meta = read_meta(folder)
    servers = list(meta["servers"].values())
    if meta["source"] != "measured" or len({(each["engine"], each["model"]) for each in servers}) != 1:
        raise UserError(f"{folder} is not a measured run of one engine and model: give --fit one that is.")
    server = servers[0]
    # Overlapping requests are replayed, which needs the settings of the one server that they shared.
    can_replay = len(servers) == 1 and server.get("replicas", 1) == 1
    alone: list[Timed] = []
    passes: dict[tuple[str, int], list[Timed]] = {}
    for record in read_lines(folder, Record):
        if record.status != "ok":
            continue
        ttft_s, total_s = (None, None) if record.abandoned else (record.ttft_s, record.total_s)
        timed = Timed(record.prompt_tokens, record.cached_tokens, record.output_tokens, ttft_s, total_s, record.sent_s)
        if not meta["arms"][record.arm]["load"]["overlapping"]:
            alone.append(timed)
        elif can_replay:
            passes.setdefault((record.arm, record.repeat), []).append(timed)
    overlapping = [sorted(each, key=lambda timed: timed.sent_s)[:MOST_OVERLAPPING] for each in passes.values()]
    flags = UserFlags(server.get("command") or ())
    batching = batching_of(server["engine"], flags, server.get("device") != "cpu", server.get("slots"))
    model = server["model"] or "a model"
    return Measurements(server["engine"], model, batching, alone, overlapping, server.get("cache_tokens"))
