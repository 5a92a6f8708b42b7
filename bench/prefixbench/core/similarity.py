"""Says how two texts differ: in spelling, in volatile values, by one passage, or altogether."""

import json
import re
from functools import lru_cache

from prefixbench.core.messages import split_system, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Request

CONTEXT_CHARS = 40
EXCERPT_CHARS = 120
_WORD = re.compile(r"[\w-]+")
_CALENDAR = (
    "monday tuesday wednesday thursday friday saturday sunday january february march april may june july august "
    "september october november december"
).split()
_TIME_WORDS = {*_CALENDAR, *(word[:3] for word in _CALENDAR), "am", "pm"}
_VALUE = re.compile(r"\d|\A[0-9a-f-]{5,}\Z", re.IGNORECASE)
_LABELLED = re.compile(
    r"((?:(?<![a-z])(?i:id|cch|nonce|uuid|hash|checksum|session|seed|cwd|workdir|directory)|[a-z]I[dD])"
    r"[\"']? ?[:=] ?[\"']?)[\w/+.-]+"
)
_RUN_OF_VALUES = re.compile(r"\0(?:\W{0,3}\0)+")


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Quotes both texts, from just before their first difference."""
    start = max(0, common_prefix(before, after) - CONTEXT_CHARS)
    return before[start : start + EXCERPT_CHARS], after[start : start + EXCERPT_CHARS]


def differing_middles(before: str, after: str) -> tuple[str, str]:
    """Returns both texts without the beginning and the end that they share."""
    start = common_prefix(before, after)
    before, after = before[start:], after[start:]
    end = common_prefix(before[::-1], after[::-1])
    return before[: len(before) - end], after[: len(after) - end]


def without_values(text: str) -> str:
    """Puts one and the same mark in place of each clock, id and counter."""

    def mask(word: re.Match[str]) -> str:
        return "\0" if _VALUE.search(word[0]) or word[0].lower() in _TIME_WORDS else word[0]

    return _RUN_OF_VALUES.sub("\0", _WORD.sub(mask, _LABELLED.sub("\\1\0", text)))


def _canonical(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return "".join(text.split())


def same_json_text(before: str, after: str) -> bool:
    """Tells whether the texts are equal, or are one JSON value in two spellings."""
    if before == after:
        return True
    try:
        return json.dumps(json.loads(before), sort_keys=True) == json.dumps(json.loads(after), sort_keys=True)
    except (ValueError, RecursionError):
        return False


def only_spelling_differs(before: str, after: str) -> bool:
    """Tells whether the texts are equal but for white space or the way their JSON is written."""
    return _canonical(before) == _canonical(after)


def only_values_differ(before: str, after: str) -> bool:
    """Tells whether the texts are equal but for clocks, ids and counters."""
    old_lines, new_lines = before.split("\n"), after.split("\n")
    if len(old_lines) != len(new_lines):
        return False
    pairs = zip(old_lines, new_lines, strict=True)
    return all(old == new or without_values(old) == without_values(new) for old, new in pairs)


def starts_with_changed_value(before: str, after: str) -> bool:
    """Tells whether the first difference is a clock, id or counter, in texts that differ in few other lines."""
    old_lines, new_lines = before.split("\n"), after.split("\n")
    first = next(((old, new) for old, new in zip(old_lines, new_lines, strict=False) if old != new), None)
    if first is None or not only_values_differ(*first):
        return False
    return sum(map(len, set(old_lines) ^ set(new_lines))) <= len(after) / 10


def only_order_differs(before: str, after: str) -> bool:
    """Tells whether the texts have the same lines."""
    return sorted(before.splitlines()) == sorted(after.splitlines())


def system_text(request: Request) -> str:
    return "\n".join(map(text_of, split_system(request.messages)[0]))


@lru_cache(maxsize=64)
def _phrases(text: str) -> frozenset[int]:
    words = text.split()
    return frozenset(map(hash, zip(words, words[1:], words[2:], strict=False)))


def mostly_alike(one: str, other: str) -> bool:
    """Tells whether more than half of the longer text is in the shorter one too."""
    if one == other:
        return True
    longest = max(len(one), len(other))
    if min(len(one), len(other)) < longest / 2:
        return False
    if max(map(len, differing_middles(one, other))) < longest / 2:
        return True
    ours, theirs = _phrases(one), _phrases(other)
    return len(ours & theirs) > max(len(ours), len(theirs)) / 2 or only_values_differ(one, other)


def same_role(one: Request, other: Request) -> bool:
    """Tells whether the two system prompts give the model the same job, unlike a title call's and an agent's."""
    return mostly_alike(system_text(one), system_text(other))
