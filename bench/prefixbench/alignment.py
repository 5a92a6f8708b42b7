"""Lines up two requests' messages: which stayed, which were edited, and which are new."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from prefixbench.chat import Message, reasoning_of, text_of
from prefixbench.prefix import common_prefix

_DIGITS_AND_SPACE = re.compile(r"[\d\s]+")


@dataclass(frozen=True)
class Edit:
    """`old` became `new`, which begins at `start` in the later request."""

    start: int
    old: Sequence[Message]
    new: Sequence[Message]
    same_message: bool = False  # one message in two versions

    @property
    def end(self) -> int:
        return self.start + len(self.new)


def fingerprint(message: Message) -> Hashable:
    calls = tuple((c.get("id"), *c["function"].values()) for c in message.get("tool_calls") or ())
    content = message.get("content") or ""
    parts = content if isinstance(content, str) else tuple(part.get("text") or str(part) for part in content)
    return message["role"], parts, calls, message.get("tool_call_id"), message.get("name"), reasoning_of(message)


def align(before: Sequence[Message], after: Sequence[Message]) -> list[Edit]:
    shared = 0
    for old, new in zip(before, after, strict=False):
        if old is not new and old != new:
            break
        shared += 1
    olds, news = before[shared:], after[shared:]
    if not olds:
        return [Edit(shared, (), news)] if news else []
    matcher = SequenceMatcher(None, list(map(fingerprint, olds)), list(map(fingerprint, news)), autojunk=False)
    edits = []
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        if tag != "equal":
            edits += _paired(Edit(shared + start, olds[old_start:old_end], news[start:end]))
    return edits


def _paired(block: Edit) -> list[Edit]:
    """Splits edited messages off the front of a changed block."""
    old, new = list(block.old), list(block.new)
    edits: list[Edit] = []
    alike = _resembles if len(old) <= len(new) else _is_version
    while old and new and alike(old[0], new[0]):
        edits.append(Edit(block.start + len(edits), [old.pop(0)], [new.pop(0)], same_message=True))
    if old or new:
        one_for_one = len(old) == len(new) == 1 and old[0]["role"] == new[0]["role"]
        edits.append(Edit(block.start + len(edits), old, new, one_for_one))
    return edits


def _call_ids(message: Message) -> list[str]:
    return [call.get("id", "") for call in message.get("tool_calls") or ()] or [message.get("tool_call_id", "")]


def _is_version(old: Message, new: Message) -> bool:
    if old["role"] != new["role"]:
        return False
    if old["role"] in ("system", "developer") or (any(_call_ids(old)) and _call_ids(old) == _call_ids(new)):
        return True
    one, other = ((text_of(m), *(c["function"]["arguments"] for c in m.get("tool_calls") or ())) for m in (old, new))
    return _DIGITS_AND_SPACE.sub("", "".join(one)) == _DIGITS_AND_SPACE.sub("", "".join(other))


def _resembles(old: Message, new: Message) -> bool:
    if _is_version(old, new):
        return True
    one, other = text_of(old), text_of(new)
    shared = common_prefix(one, other) + common_prefix(one[::-1], other[::-1])
    plain = not any(_call_ids(old)) and old["role"] == new["role"]
    return plain and shared > min(len(one), len(other)) / 2
