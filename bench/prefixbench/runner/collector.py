"""Reads a server's counters around an arm, and checks them against the requests' own counts."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

import psutil

from prefixbench.engines import metrics
from prefixbench.results.lines import Scrape
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.lag import LagMeter
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.server import Server
from prefixbench.servers.sums import RequestSums

SCRAPE_EVERY_S = 5
LEAST_WATCHED_S = 2
BUSY_SHARE = 0.1
SETTLE_S = 3  # counters move just after a stream ends
MOST_READINGS = 3
PRINTED_DIGITS = 6  # llama.cpp's precision


class Collector:
    """Watches the servers, the machine and this client during each round of one arm."""

    def __init__(self, servers: Sequence[Server], arm_pass: Pass) -> None:
        self._servers, self._facts, self._pass = servers, servers[0].facts, arm_pass
        self._pages: list[tuple[float, list[object]]] = []  # parsed once timing has ended
        self._lag = LagMeter()
        self._other_cpu_s = 0.0
        self._watched_s = 0.0

    @contextlib.asynccontextmanager
    async def measuring(self) -> AsyncIterator[None]:
        arm_pass = self._pass
        first_page, sums_before = await self._settled_page(), self._request_sums()
        other_cpu_s, began_at = _other_cpu_s(), time.perf_counter()
        watchers = []
        if arm_pass.arm.load.overlapping:  # which leaves no gap to scrape in
            watchers = [asyncio.create_task(self._scrape_often()), asyncio.create_task(self._lag.watch())]
        else:
            arm_pass.between_turns = self._scrape_if_due
        arm_pass.stopwatch.start()
        try:
            yield
        finally:
            arm_pass.stopwatch.stop()
            for watcher in watchers:
                watcher.cancel()
        self._other_cpu_s += _other_cpu_s() - other_cpu_s
        self._watched_s += time.perf_counter() - began_at
        await self._compare_counters(first_page, self._request_sums().since(sums_before))
        self._write_pages()

    def _request_sums(self) -> RequestSums:
        return RequestSums.of([server.sums for server in self._servers])

    async def _fetch(self) -> list[object]:
        if not self._facts.counters:
            return []
        return [await server.client.call("/metrics") for server in self._servers]

    async def _settled_page(self) -> list[object]:
        """Counters move just after a request ends, so this waits until two readings agree."""
        page = await self._fetch()
        for _ in range(MOST_READINGS):
            if not _samples(page):
                break
            await asyncio.sleep(self._facts.counter_delay_s)
            earlier, page = page, await self._fetch()
            if self._token_counters(earlier) == self._token_counters(page):
                break
        self._pages.append((self._pass.elapsed_s, page))
        return page

    def _counters(self, page: list[object]) -> dict[str, float | None]:
        return metrics.read_counters(_samples(page), self._facts)

    def _token_counters(self, page: list[object]) -> list[float | None]:
        values = self._counters(page)
        return [values[name] for name in self._facts.counters if name.endswith("_tokens")]

    async def _scrape_if_due(self) -> None:
        if self._pass.elapsed_s - self._pages[-1][0] >= SCRAPE_EVERY_S:
            self._pages.append((self._pass.elapsed_s, await self._fetch()))

    async def _scrape_often(self) -> None:
        while True:
            await asyncio.sleep(SCRAPE_EVERY_S)
            self._pages.append((self._pass.elapsed_s, await self._fetch()))

    async def _compare_counters(self, first_page: list[object], sums: RequestSums) -> None:
        if not _samples(first_page):
            return
        before, deadline = self._counters(first_page), time.monotonic() + SETTLE_S
        while True:
            page = await self._fetch()
            after = self._counters(page)
            changes = {name: _change(before[name], after[name]) for name in self._facts.counters}
            gaps = _gaps(sums, changes, after)
            if not any(gaps.values()) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        self._pages.append((self._pass.elapsed_s, page))
        totals, total_gaps = self._pass.result.counters, self._pass.result.counter_gaps
        for name, gap in gaps.items():
            total_gaps[name] = total_gaps.get(name, 0) + gap
        for name, change in changes.items():
            so_far = totals.get(name, 0.0)
            totals[name] = None if change is None or so_far is None else round(so_far + change, 6)

    def finish(self) -> None:
        """Warns of whatever makes the arm's numbers doubtful."""
        arm_pass, result, server = self._pass, self._pass.result, self._servers[0]
        shares_our_cpu = isinstance(server, LaunchedServer) and server.setup.device == "cpu"
        result.duration_s = round(arm_pass.elapsed_s, 6)
        self._lag.judge(result, arm_pass.tally.ttfts_s)
        if shares_our_cpu and self._watched_s > LEAST_WATCHED_S:
            share = self._other_cpu_s / self._watched_s / (psutil.cpu_count() or 1)
            if share > BUSY_SHARE:
                result.warnings.append(f"Other programs used {share:.0%} of the CPU, so times may be too long.")
        if arm_pass.tally.overcounted:
            result.warnings.append(
                f"{arm_pass.tally.overcounted} requests report more cached tokens than their prompt has."
            )
        gaps = result.counter_gaps
        result.counters_agree = not any(gaps.values()) if gaps else None
        if result.counters_agree is False:
            others = min(gaps.values()) >= 0 and not isinstance(server, LaunchedServer)
            shown = ", ".join(f"{name} {gap:+,.0f}" for name, gap in gaps.items() if gap)
            cause = "Other traffic reached the server" if others else "The server's counters disagree with its replies"
            result.warnings.append(f"{cause} ({shown}).")

    def _write_pages(self) -> None:
        """The server's own series are kept only at the start and the end of the arm."""
        arm_pass, last = self._pass, len(self._pages) - 1
        for number, (time_s, page) in enumerate(self._pages):
            is_edge = (arm_pass.round, number) in ((0, 0), (arm_pass.result.rounds - 1, last))
            samples = _samples(page)
            if samples:
                values, series = self._counters(page), _series(samples) if is_edge else {}
                arm_pass.write(Scrape(**arm_pass.place, time_s=round(time_s, 3), values=values, series=series))
        self._pages.clear()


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


def _gaps(sums: RequestSums, changes: dict[str, float | None], totals: dict[str, float | None]) -> dict[str, int]:
    """By how much each counter exceeds the sum over the requests."""
    prompt = None if sums.without_prompt_count else sums.prompt_tokens
    cached = None if sums.without_cached_count else sums.cached_tokens
    uncached = None if prompt is None or cached is None else prompt - cached
    ours = {"prompt_tokens": prompt, "cached_tokens": cached, "uncached_tokens": uncached}
    gaps = {}
    for name, summed in ours.items():
        if summed is not None and (change := changes.get(name)) is not None:
            total = totals[name] or 0
            rounded = total >= 10**PRINTED_DIGITS and total == float(f"{total:.{PRINTED_DIGITS}g}")
            slack = total / 10 ** (PRINTED_DIGITS - 1) if rounded else 0
            gaps[name] = round(change - summed) if abs(change - summed) > slack else 0
    return gaps


def _series(samples: list[metrics.Sample]) -> dict[str, float]:
    """All but histogram buckets, creation times and the series that describe the machine."""
    kept = (s for s in samples if ":" in s.name and not s.name.endswith(("_bucket", "_created")))
    return {s.name + (json.dumps(s.labels, separators=(",", "=")) if s.labels else ""): s.value for s in kept}
