"""Token counts, as servers spell them. A count that is absent is None, never zero."""

import reprlib
from collections.abc import Callable
from typing import NamedTuple

from prefixbench.core.messages import Json

MAX_COUNT = 10**12
# Is told what is wrong with a count. If it returns, that count is unknown.
Complain = Callable[[str], None]


class Counts(NamedTuple):
    prompt_tokens: int | None  # the whole prompt, cached or not
    cached_tokens: int | None
    output_tokens: int | None


def refuse(problem: str) -> None:
    raise ValueError(problem)


def quantity(value: object) -> float | None:
    """Reads a number of zero or more, also from a string. Anything else gives None."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if 0 <= number <= MAX_COUNT else None


def read_count(holder: object, path: str, complain: Complain = refuse) -> int | None:
    """Reads the count at a dotted path. It may be spelled 12, 12.0 or "12"."""
    value = holder
    for key in path.split("."):
        if not isinstance(value, dict):
            complain(f"{path} should be in an object, not in {reprlib.repr(value)}")
            return None
        value = value.get(key)
        if value is None:
            return None
    number = quantity(value)
    if number is None or not number.is_integer():
        complain(f"{path} is {reprlib.repr(value)}, which is not a whole number of zero or more")
        return None
    return int(number)


def read_usage(usage: Json, complain: Complain = refuse) -> Counts:
    """Reads the usage of a chat completion."""
    spellings = (
        "prompt_tokens_details.cached_tokens",
        "cached_tokens",
        "prompt_cache_hit_tokens",
        "cache_read_input_tokens",
    )
    found = (read_count(usage, path, complain) for path in spellings)
    cached = next((count for count in found if count is not None), None)
    return Counts(
        read_count(usage, "prompt_tokens", complain), cached, read_count(usage, "completion_tokens", complain)
    )


def read_responses_usage(usage: Json, complain: Complain = refuse) -> Counts:
    """Reads the usage of the Responses API, whose `input_tokens` includes the cached tokens."""
    return Counts(
        read_count(usage, "input_tokens", complain),
        read_count(usage, "input_tokens_details.cached_tokens", complain),
        read_count(usage, "output_tokens", complain),
    )


def read_messages_usage(usage: Json, complain: Complain = refuse) -> Counts:
    """Reads the usage of the Messages API, whose `input_tokens` leaves out what the cache read and wrote."""
    problems: list[str] = []
    fresh = read_count(usage, "input_tokens", problems.append)
    cached = read_count(usage, "cache_read_input_tokens", problems.append)
    written = read_count(usage, "cache_creation_input_tokens", problems.append)
    for problem in problems:
        complain(problem)
    prompt = None if fresh is None or problems else fresh + (cached or 0) + (written or 0)
    return Counts(prompt, cached, read_count(usage, "output_tokens", complain))
