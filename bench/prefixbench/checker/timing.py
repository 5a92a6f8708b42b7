"""Judges hits by time alone. Noise makes a request slower and never faster, so the quickest try is believed."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixbench.checker.result import Outcome, slight_tokens

LEAST_PAIRS = 3
# A hit takes less than the first share of a cold prompt's time, and a miss more than the second.
HIT_SHARE, MISS_SHARE = 0.45, 0.75
LEAST_PREFILL_S = 0.03  # below this, reading and tokenising the request may be most of the time
STEADY_SHARE = 0.3  # of a cold prompt's time: how far two like requests may differ on a quiet server
DEPTH_FACTOR = 2  # a prompt's last token costs at most twice its average token
CLEAR_FACTOR = 4  # a cold prompt must take this many times the floor before a partial loss can be seen
MOST_SHARE = 0.6  # otherwise only a loss of this share of the prompt counts


def caching_by_time(cold_s: Sequence[float], warm_s: Sequence[float], tiny_s: Sequence[float]) -> bool | None:
    """Compares the times of new prompts, of their next turns and of tiny requests. None is "cannot tell"."""
    if len(cold_s) < LEAST_PAIRS:
        return None
    floor_s = min(tiny_s)
    prefill_s = min(cold_s) - floor_s
    if prefill_s < max(LEAST_PREFILL_S, floor_s / 2):
        return None
    shares = [(seconds - floor_s) / prefill_s for seconds in warm_s]
    hits = sum(share < HIT_SHARE for share in shares)
    # One slow turn among five is put down to noise.
    if hits >= len(shares) - len(shares) // 5:
        return True
    # Noise alone can make every turn slow, so a miss counts only if the quickest tries of each kind agree.
    gaps_s = [sorted(times_s)[1] - min(times_s) for times_s in (cold_s, warm_s, tiny_s)]
    if min(shares) > MISS_SHARE and max(gaps_s) < STEADY_SHARE * prefill_s:
        return False
    return None


@dataclass(frozen=True)
class Scale:
    """Turns a request's time into the tokens that the server computed for it."""

    floor_s: float  # the time of a request that computes nothing
    token_s: float  # of the average token of a cold prompt

    def lost_tokens(self, ttft_s: float, new_tokens: int) -> float:
        """Gives what the new tokens cannot explain. They lie deep in the prompt, where each costs more."""
        return max(0, (ttft_s - self.floor_s) / self.token_s - DEPTH_FACTOR * new_tokens)

    def outcome(self, ttft_s: float, expected_tokens: int, new_tokens: int) -> Outcome:
        lost_tokens = self.lost_tokens(ttft_s, new_tokens)
        if lost_tokens <= min(slight_tokens(expected_tokens), expected_tokens / 3):
            return Outcome.KEPT
        # Where much of the time is not prefill, that part may grow with the messages, and pass for a partial loss.
        is_clear = expected_tokens * self.token_s > CLEAR_FACTOR * self.floor_s
        least_tokens = DEPTH_FACTOR * slight_tokens(expected_tokens) if is_clear else MOST_SHARE * expected_tokens
        return Outcome.LOST if lost_tokens > least_tokens else Outcome.UNSURE
