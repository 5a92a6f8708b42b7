"""Lines up two requests' messages: which stayed, which were edited, and which are new."""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from prefixbench.core.messages import Message, reasoning_of, text_of
from prefixbench.core.prefix import common_prefix

_DIGITS_AND_SPACE = re.compile(r"[\d\s]+")
MOST_PAIRS_PER_MESSAGE = 8  # of equal messages; difflib's time grows with their number
SURE_RUN = 16  # this many equal messages in a row do not line up by chance
Block = tuple[int, int, int, int]  # where a changed stretch starts and ends, in the old and in the new messages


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
    """Returns the edits in the order of the messages. Growth is a last edit with no old messages."""
    edits: list[Edit] = []
    shared = 0
    for old, new in zip(before, after, strict=False):
        if old is not new and old != new:
            if shared or old["role"] != "system" or new["role"] != "system" or _has_more_system(before, after):
                break
            if fingerprint(old) != fingerprint(new):
                edits.append(Edit(0, [old], [new], same_message=True))
        shared += 1
    olds, news = before[shared:], after[shared:]
    if not olds:
        return [*edits, Edit(shared, (), news)] if news else edits
    for old_start, old_end, start, end in _changed_blocks(*_as_letters(olds, news)):
        edits += _paired(Edit(shared + start, olds[old_start:old_end], news[start:end]))
    return edits


def _has_more_system(before: Sequence[Message], after: Sequence[Message]) -> bool:
    return any(message["role"] == "system" for message in (*before[1:2], *after[1:2]))


def _as_letters(olds: Sequence[Message], news: Sequence[Message]) -> tuple[str, str]:
    """Writes each list with one character for each message, so that it can be searched as text."""
    by_content: dict[Hashable, str] = {}
    by_identity: dict[int, str] = {}
    for message in (*olds, *news):
        if id(message) not in by_identity:
            by_identity[id(message)] = by_content.setdefault(fingerprint(message), chr(len(by_content)))
    return "".join(by_identity[id(each)] for each in olds), "".join(by_identity[id(each)] for each in news)


def _changed_blocks(old: str, new: str) -> Iterator[Block]:
    counts = Counter(old)
    equal_pairs = sum(counts[letter] * count for letter, count in Counter(new).items())
    if equal_pairs <= MOST_PAIRS_PER_MESSAGE * (len(old) + len(new)):
        opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        yield from (opcode[1:] for opcode in opcodes if opcode[0] != "equal")
        return
    old_start = start = 0
    while old_start < len(old) or start < len(new):
        run = common_prefix(old[old_start:], new, start)
        old_start, start = old_start + run, start + run
        old_end, end = _next_match(old, new, old_start, start)
        if (old_end, end) != (old_start, start):
            yield old_start, old_end, start, end
        old_start, start = old_end, end


def _next_match(old: str, new: str, old_start: int, start: int) -> tuple[int, int]:
    """Finds the nearest place at which two lists with many repeats agree again, or else their ends."""
    places = [(old_start + skipped, start + skipped) for skipped in range(1, 4)]
    for skipped in range(4):
        for length in (SURE_RUN, 1):
            places.append((old.find(new[start + skipped : start + skipped + length], old_start), start + skipped))
            places.append((old_start + skipped, new.find(old[old_start + skipped :][:length], start)))

    def merit(place: tuple[int, int]) -> tuple[int, int]:
        return common_prefix(old[place[0] : place[0] + SURE_RUN], new, place[1]), -sum(place)

    inside = [place for place in places if 0 <= place[0] < len(old) and 0 <= place[1] < len(new)]
    return max((place for place in inside if merit(place)[0]), key=merit, default=(len(old), len(new)))


def _paired(block: Edit) -> list[Edit]:
    """Splits edited messages off the front of a changed block."""
    old, new = deque(block.old), deque(block.new)
    edits: list[Edit] = []
    alike = _resembles if len(old) <= len(new) else _is_version
    while old and new and alike(old[0], new[0]):
        edits.append(Edit(block.start + len(edits), [old.popleft()], [new.popleft()], same_message=True))
    if old or new:
        one_for_one = len(old) == len(new) == 1 and old[0]["role"] == new[0]["role"]
        edits.append(Edit(block.start + len(edits), list(old), list(new), one_for_one))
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
