"""Judges hits by time alone. Noise makes a request slower and never faster, so the quickest try is believed."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixbench.checker.result import Outcome, slight_tokens

LEAST_PAIRS = 3
# A hit takes less than the first share of a cold prompt's time, and a miss more than the second.
HIT_SHARE, MISS_SHARE = 0.45, 0.75
LEAST_PREFILL_S = 0.03  # below this, reading and tokenising the request may be most of the time
STEADY_FACTOR = 1.5  # how far the second quickest cold control may be from the quickest
DEPTH_FACTOR = 2  # a prompt's last token costs at most twice its average token


def caching_by_time(cold_s: Sequence[float], warm_s: Sequence[float], floor_s: float) -> bool | None:
    """Compares new prompts with their next turns. `floor_s` is the time of a tiny request. None is "cannot tell"."""
    if len(cold_s) < LEAST_PAIRS:
        return None
    quickest_s, second_s = (seconds - floor_s for seconds in sorted(cold_s)[:2])
    if quickest_s < max(LEAST_PREFILL_S, floor_s / 2):
        return None
    shares = [(seconds - floor_s) / quickest_s for seconds in warm_s]
    hits = sum(share < HIT_SHARE for share in shares)
    # One slow turn among five is put down to noise.
    if hits >= len(shares) - len(shares) // 5:
        return True
    if min(shares) > MISS_SHARE and second_s < STEADY_FACTOR * quickest_s:
        return False
    return None


@dataclass(frozen=True)
class Scale:
    """Turns a request's time into the tokens that the server computed for it."""

    floor_s: float  # the time of a request that computes nothing
    token_s: float  # of the average token of a cold prompt

    def lost_tokens(self, ttft_s: float, new_tokens: int) -> float:
        """Gives the most that a request of this time can have lost."""
        return max(0, (ttft_s - self.floor_s) / self.token_s - new_tokens)

    def outcome(self, ttft_s: float, expected_tokens: int, new_tokens: int) -> Outcome:
        lost_tokens = self.lost_tokens(ttft_s, new_tokens)
        # The new tokens lie deep in the prompt, where each costs more.
        lost_tokens -= (DEPTH_FACTOR - 1) * new_tokens
        if lost_tokens <= min(slight_tokens(expected_tokens), expected_tokens / 3):
            return Outcome.KEPT
        return Outcome.LOST if lost_tokens > DEPTH_FACTOR * slight_tokens(expected_tokens) else Outcome.UNSURE
