"""What an arm's cache holds when the arm takes up its next round."""

from collections.abc import Sequence
from typing import TypeVar

# The cache is reset between arms. The first requests of the last conversations then put the shared system prompt
# back. It takes two, as a server saves a hybrid model's state only where it has seen two prompts part.
OPENINGS = 2
T = TypeVar("T")


def resent_openings(first_requests: Sequence[T]) -> list[T]:
    """Picks, from the first request of each conversation so far, those that are sent again before a round."""
    return list(first_requests[-OPENINGS:])
