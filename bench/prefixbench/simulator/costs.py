"""What a server's steps compute, and how long that takes."""

from dataclasses import dataclass
from typing import NamedTuple


class Work(NamedTuple):
    steps: float
    tokens: float  # computed, in prompts and outputs
    prefill_pairs: float  # of a computed prompt token and a token that it attends to
    decode_pairs: float  # the same for output tokens, which cost more, since each reads its whole cache alone


def attended_pairs(start: int, tokens: int) -> float:
    """Counts the earlier tokens that `tokens` new ones attend to, when they follow `start` others."""
    return tokens * (start + tokens / 2)


@dataclass(frozen=True)
class Costs:
    """The first two pass before a request reaches the scheduler, and hold up no other. The rest price `Work`."""

    request_s: float = 0.0
    read_token_s: float = 0.0  # for each token of the prompt, cached or not
    step_s: float = 0.0
    token_s: float = 0.0
    prefill_pair_s: float = 0.0
    decode_pair_s: float = 0.0

    def reading_s(self, prompt_tokens: int) -> float:
        return self.request_s + self.read_token_s * prompt_tokens

    def work_s(self, work: Work) -> float:
        attention_s = self.prefill_pair_s * work.prefill_pairs + self.decode_pair_s * work.decode_pairs
        return self.step_s * work.steps + self.token_s * work.tokens + attention_s


# Without a fit, steps only put requests in order. They take next to no time beside any pause.
UNTIMED = Costs(step_s=1e-6)
