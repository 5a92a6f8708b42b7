"""Waits out a server's HTTP 429."""

import asyncio
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 30.0  # unless the server asks for more
POLL_S = 0.02


def asked_wait_s(retry_after: str | None) -> float | None:
    """Reads a Retry-After header, which holds seconds or a date."""
    if not retry_after:
        return None
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return None


class RateLimitWaits:
    """The waits of one request. Each is as long as the server asks, or else twice the one before."""

    def __init__(self, patience_s: float) -> None:
        self.count = 0
        self._gives_up_at = time.monotonic() + patience_s
        self._backoff_s = FIRST_WAIT_S

    async def wait(self, retry_after: str | None, abandon: Callable[[], bool] | None = None) -> bool:
        """Gives False when the request should not be sent again."""
        wait_s = asked_wait_s(retry_after)
        if wait_s is None or wait_s <= 0:
            wait_s, self._backoff_s = self._backoff_s, min(2 * self._backoff_s, LONGEST_WAIT_S)
        ends_at = time.monotonic() + wait_s
        if ends_at > self._gives_up_at:
            return False
        while time.monotonic() < ends_at:
            if abandon and abandon():
                return False
            await asyncio.sleep(POLL_S)
        self.count += 1
        return True
