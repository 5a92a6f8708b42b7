"""Sorts a request's messages by what they are to an earlier request: the same, revised, inserted or new."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from prefixbench.core.alignment import align, fingerprint
from prefixbench.core.messages import Message

_MODEL_ROLES = ("assistant", "tool")


@dataclass(frozen=True)
class Match:
    pairs: list[tuple[Message, Message]]  # each earlier message that is not the very same now, with its new version
    inserted: list[Message]  # new, but placed among the earlier ones
    newer: list[Message]  # what the conversation has grown by


def match(before: Sequence[Message], after: Sequence[Message]) -> Match | None:
    """Gives None if an earlier message is gone, or if the model's replies have changed their order."""
    sources = _sources(before, after)
    if sources is None:
        return None
    replies = [source for _, source in sorted(sources.items()) if before[source]["role"] == "assistant"]
    if replies != sorted(replies):
        return None
    start = _start_of_growth(after, sources)
    unknown = [index for index in range(len(after)) if index not in sources]
    return Match(
        pairs=[(before[old], after[new]) for new, old in sorted(sources.items()) if before[old] is not after[new]],
        inserted=[after[index] for index in unknown if index < start],
        newer=[after[index] for index in unknown if index >= start],
    )


def _sources(before: Sequence[Message], after: Sequence[Message]) -> dict[int, int] | None:
    """Maps the places of the later messages to those of the earlier ones that they are versions of."""
    sources: dict[int, int] = {}
    left: dict[Hashable, deque[int]] = {}
    arrived: list[int] = []
    revised: list[int] = []
    old = new = 0
    for edit in align(before, after):
        while new < edit.start:
            sources[new] = old
            old, new = old + 1, new + 1
        if edit.same_message:
            sources[new] = old
            revised.append(new)
        else:
            for offset, message in enumerate(edit.old):
                left.setdefault(fingerprint(message), deque()).append(old + offset)
            arrived += range(edit.start, edit.end)
        old, new = old + len(edit.old), edit.end
    sources.update(zip(range(new, len(after)), range(old, len(before)), strict=True))

    if left:
        for index in arrived:
            moved_from = left.get(fingerprint(after[index]))
            if moved_from:
                sources[index] = moved_from.popleft()
    # In a sliding window, a message can look like a revision of the one whose place it took.
    replaced = {fingerprint(before[sources[index]]) for index in revised}
    has_slid = any(fingerprint(after[index]) in replaced for index in revised)
    return None if has_slid or any(left.values()) else sources


def _start_of_growth(messages: Sequence[Message], sources: dict[int, int]) -> int:
    """Growth starts behind the last known message, or at the new reply if a note is kept behind that."""
    start = max(sources, default=-1) + 1
    for index in reversed(range(start)):
        role = messages[index]["role"]
        if index in sources and role in _MODEL_ROLES:
            break
        if role == "assistant":
            start = index
    return start
