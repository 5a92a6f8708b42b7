"""Reads a server's counters around an arm, and checks them against the requests' own counts."""

import asyncio
import contextlib
import json
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import psutil

from prefixbench.engines import metrics
from prefixbench.records import Line, Pass, Prompt, Record, Scrape
from prefixbench.server import Server
from prefixbench.session import Trial

SCRAPE_EVERY_S = 5
LEAST_WATCHED_S = 2
BUSY_SHARE = 0.1
SETTLE_S = 3  # counters move just after a stream ends
PRINTED_DIGITS = 6  # llama.cpp's precision


@dataclass
class Tally:
    """Sums over an arm's records, on their way to `write`."""

    write: Callable[[Line], None]
    keeps_lines: bool = False  # for the ledger
    prompts: list[Prompt] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    ttfts_s: "array[float]" = field(default_factory=lambda: array("f"))
    sums: dict[str, int | None] = field(default_factory=lambda: {"prompt_tokens": 0, "cached_tokens": 0})
    failed: int = 0
    first_error: str | None = None
    overcounted: int = 0
    least_cached_tokens: int | None = None

    def add(self, line: Line) -> None:
        self.write(line)
        if isinstance(line, Prompt) and self.keeps_lines:
            self.prompts.append(line)
        if not isinstance(line, Record):
            return
        if self.keeps_lines:
            self.records.append(line)
        if line.ttft_s is not None:
            self.ttfts_s.append(line.ttft_s)
        if line.error:
            self.failed += 1
            self.first_error = self.first_error or line.error
        for name, so_far in self.sums.items():
            count = getattr(line, name)
            self.sums[name] = None if count is None or so_far is None else so_far + count
        if line.cached_tokens is not None:
            self.overcounted += line.cached_tokens > (line.prompt_tokens or math.inf)
            if self.least_cached_tokens is None or line.cached_tokens < self.least_cached_tokens:
                self.least_cached_tokens = line.cached_tokens


class Collector:
    def __init__(self, servers: Sequence[Server]) -> None:
        self.servers, self.server = servers, servers[0]
        self._pages: list[tuple[float, list[object]]] = []  # parsed once timing has ended
        self._other_cpu_s = 0.0

    async def start(self) -> None:
        await self.scrape(0)
        self._other_cpu_s = _other_cpu_s()

    async def scrape(self, time_s: float) -> None:
        if self.server.engine.counters:
            self._pages.append((time_s, await self._fetch()))

    async def _fetch(self) -> list[object]:
        return [await server.client.call("/metrics") for server in self.servers]

    async def scrape_if_due(self, trial: Trial) -> None:
        if self._pages and trial.elapsed_s - self._pages[-1][0] >= SCRAPE_EVERY_S:
            await self.scrape(trial.elapsed_s)

    async def watch(self, trial: Trial) -> None:
        """For overlapping requests, which leave no gap to scrape in."""
        while True:
            await asyncio.sleep(SCRAPE_EVERY_S)
            await self.scrape(trial.elapsed_s)

    async def finish(self, trial: Trial, tally: Tally, result: Pass) -> None:
        if self.server.process and self.server.engine.device == "cpu" and trial.elapsed_s > LEAST_WATCHED_S:
            share = (_other_cpu_s() - self._other_cpu_s) / trial.elapsed_s / (psutil.cpu_count() or 1)
            if share > BUSY_SHARE:
                result.warnings.append(f"Other programs used {share:.0%} of the CPU, so its times may be too long.")
        if tally.overcounted:
            result.warnings.append(f"{tally.overcounted} requests report more cached tokens than their prompt has.")
        if not self._pages or not (first := _samples(self._pages[0][1])):
            return
        engine, ended_s = self.server.engine, trial.elapsed_s
        before = engine.read_counters(first)
        while True:
            page = await self._fetch()
            after = engine.read_counters(_samples(page))
            result.counters = {name: _change(before[name], after[name]) for name in engine.counters}
            gaps = _gaps(tally, result.counters, after)
            if not any(gaps.values()) or trial.elapsed_s - ended_s > SETTLE_S:
                break
            await asyncio.sleep(0.05)
        result.counters_agree = not any(gaps.values()) if gaps else None
        if result.counters_agree is False:
            others = min(gaps.values()) >= 0 and not self.server.process
            shown = ", ".join(f"{name} {gap:+,.0f}" for name, gap in gaps.items() if gap)
            cause = "Other traffic reached the server" if others else "The server's counters disagree with its replies"
            result.warnings.append(f"{cause} ({shown}).")
        self._pages.append((ended_s, page))
        for number, (time_s, page) in enumerate(self._pages):
            samples = _samples(page)
            raw = _series(samples) if number in (0, len(self._pages) - 1) else {}
            values = engine.read_counters(samples)
            trial.write(
                Scrape(arm=result.arm, repeat=result.repeat, time_s=round(time_s, 3), values=values, series=raw)
            )


def _samples(pages: list[object]) -> list[metrics.Sample]:
    """Those of all replicas, or none unless each gave some."""
    parsed = list(map(metrics.parse, pages))
    if len(parsed) == 1:
        return parsed[0]
    labelled = [replace(s, labels={**s.labels, "replica": str(n)}) for n, each in enumerate(parsed) for s in each]
    return labelled if all(parsed) else []


def _other_cpu_s() -> float:
    """The machine's busy time, less that of this process and its servers."""
    times, ours = psutil.cpu_times(), psutil.Process()
    busy_s = times.user + times.nice + times.system + getattr(times, "steal", 0)
    for process in (ours, *ours.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            busy_s -= sum(process.cpu_times()[:2])
    return float(busy_s)


def _change(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else round(after - before, 6)


def _gaps(tally: Tally, changes: dict[str, float | None], totals: dict[str, float | None]) -> dict[str, float]:
    """By how much each counter exceeds the sum over the requests."""
    prompt, cached = tally.sums["prompt_tokens"], tally.sums["cached_tokens"]
    ours = {**tally.sums, "uncached_tokens": None if prompt is None or cached is None else prompt - cached}
    gaps = {}
    for name, summed in ours.items():
        if summed is not None and (change := changes.get(name)) is not None:
            total = totals[name] or 0
            rounded = total >= 10**PRINTED_DIGITS and total == float(f"{total:.{PRINTED_DIGITS}g}")
            slack = total / 10 ** (PRINTED_DIGITS - 1) if rounded else 0
            gaps[name] = change - summed if abs(change - summed) > slack else 0
    return gaps


def _series(samples: list[metrics.Sample]) -> dict[str, float]:
    """All but histogram buckets, creation times and the series that describe the machine."""
    kept = (s for s in samples if ":" in s.name and not s.name.endswith(("_bucket", "_created")))
    return {s.name + (json.dumps(s.labels, separators=(",", "=")) if s.labels else ""): s.value for s in kept}
