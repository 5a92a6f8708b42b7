"""Watches the client itself: under load, a busy event loop would pass for a slow server."""

import asyncio
import time
from array import array
from statistics import median

from prefixbench.results.lines import PassResult

TICK_S = 0.02
LEAST_LAG_S = 0.01  # less is the scheduler's noise
TOLERATED_SHARE = 0.25  # of the median TTFT


class LagMeter:
    def __init__(self) -> None:
        self._lags_s = array("f")

    async def watch(self) -> None:
        while True:
            due_at = time.perf_counter() + TICK_S
            await asyncio.sleep(TICK_S)
            self._lags_s.append(max(0.0, time.perf_counter() - due_at))

    def judge(self, result: PassResult, ttfts_s: "array[float]") -> None:
        if not self._lags_s or not ttfts_s:
            return
        lag_s = result.client_lag_s = round(sorted(self._lags_s)[int(0.99 * len(self._lags_s))], 6)
        result.client_bound = lag_s > max(LEAST_LAG_S, TOLERATED_SHARE * median(ttfts_s))
        if result.client_bound:
            result.warnings.append(
                f"The client was the bottleneck: its timers ran up to {1000 * lag_s:.0f} ms late. "
                "Lower the load, or give it a core of its own."
            )
