"""Says in a few lines how a text has changed, for a model that has only its earlier version."""

import re
from collections import Counter
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from prefixbench.core.differences import LEAST_MOVED_CHARS
from prefixbench.core.similarity import differing_middles, same_json_text, without_values

MOST_COMPARED_LINES = 1000  # the time of a comparison can grow with the square of this
MOST_REPLACED_CHARS = 2000  # a longer passage that is written anew counts as taken away
QUOTED_CHARS = 48
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:[ \w=;.-]*;", re.MULTILINE)
_HEADING = re.compile(r"#|<\w|\[[^\]]*\]$|\*\*.*\*\*$|.*:$")
_NAME_IN_LISTING = re.compile(r"[\s│|]*(?:[├└]─*|[-*] )\s*[\w./-]{1,80}")
_LIST_ENTRY = re.compile(r"\s*[-*] .{1,400}")
_GAP_MARK = re.compile(r"omitted|removed|truncated|elided|redacted|cleared|hidden|\*\*\*|…|\.\.\.", re.IGNORECASE)


class TakenAwayError(Exception):
    """The client removed something, so the earlier prompt must not be sent again."""


def _not_blank(lines: list[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]


def quoted(text: str) -> str:
    words = " ".join(text[: 4 * QUOTED_CHARS].split())
    return f'"{words}"' if len(words) <= QUOTED_CHARS else f'"{words[:QUOTED_CHARS]}…"'


def says_the_same(before: str, after: str) -> bool:
    """Tells whether the texts differ only in blank space, JSON spelling, a billing hash or the order of a list."""
    if before == after or same_json_text(before, after):
        return True
    old, new = (_not_blank(_BILLING_HEADER.sub("", text).strip().split("\n")) for text in (before, after))
    return sorted(old) == sorted(new) and _under_headings(old) == _under_headings(new)


def _under_headings(lines: list[str]) -> Counter[tuple[str, str]]:
    """Pairs each line with its heading, as a line that moves from "To do:" to "Done:" does say something."""
    pairs: Counter[tuple[str, str]] = Counter()
    heading = ""
    for line in lines:
        if _HEADING.match(line.lstrip()):
            heading = line
        pairs[heading, line] += 1
    return pairs


@dataclass
class Changes:
    """Collects what the model must be told about one request."""

    new_text: str  # of the request's new system and user messages, into which a passage may have moved
    statements: list[str] = field(default_factory=list)
    moved_passages: list[str] = field(default_factory=list)  # the prompt has them already

    def state(self, place: str, what: str, lines: list[str]) -> None:
        self.statements.append("\n".join([f"[Update to {place}. {what}]", *lines]))

    def compare(self, place: str, before: str, after: str, is_description: bool = False) -> None:
        """States each changed stretch of lines. Raises TakenAwayError if a passage is gone."""
        if says_the_same(before, after):
            return
        old, new = (_BILLING_HEADER.sub("", text).split("\n") for text in (before, after))
        values = _changed_values(old, new)
        if values:
            self.state(place, "Current value:", values)
            return
        for old_start, old_end, start, end in _changed_stretches(old, new):
            removed, added = old[old_start:old_end], new[start:end]
            if _not_blank(removed) == _not_blank(added):
                continue
            gone, come = _beyond_values(_not_blank(removed), _not_blank(added))
            if gone and come:
                _check_replacement(gone, come)
            elif gone:
                self._removal(place, gone, "\n".join(removed), is_description)
            if not _not_blank(added):
                continue
            above = _not_blank(new[:start])
            if _not_blank(removed):
                self.state(place, f"In place of {_span(_not_blank(removed))}, it now says:", added)
            else:
                self.state(place, f"After {quoted(above[-1])}, it now says:" if above else "It now starts:", added)

    def _removal(self, place: str, gone: list[str], passage: str, is_description: bool) -> None:
        passage = passage.strip("\n")
        if len(passage) >= LEAST_MOVED_CHARS and f"\n{passage}\n" in f"\n{self.new_text}\n":
            self.moved_passages.append(passage)
            return
        entry = _LIST_ENTRY if is_description and len(gone) == 1 else _NAME_IN_LISTING
        if all(entry.fullmatch(line) for line in gone):
            self.state(place, f"No longer listed: {', '.join(map(quoted, gone))}.", [])
            return
        restated = {without_values(line) for line in self.new_text.split("\n")}
        if len(passage) < LEAST_MOVED_CHARS or not all(without_values(line) in restated for line in gone):
            raise TakenAwayError


def _changed_values(old: list[str], new: list[str]) -> list[str] | None:
    """Gives the lines whose clock, id or counter is new, if nothing else says anything new."""
    old_lines, new_lines = set(old), set(new)
    removed, added = [line for line in old if line not in new_lines], [line for line in new if line not in old_lines]
    if len(removed) != len(added) or list(map(without_values, removed)) != list(map(without_values, added)):
        return None
    successors = dict(zip(removed, added, strict=True))
    updated = [successors.get(line, line) for line in old]
    return added if says_the_same("\n".join(updated), "\n".join(new)) else None


def _changed_stretches(old: list[str], new: list[str]) -> list[tuple[int, int, int, int]]:
    """Gives where each stretch starts and ends, in the old and in the new lines."""
    shortest = min(len(old), len(new))
    head = tail = 0
    while head < shortest and old[head] == new[head]:
        head += 1
    while head + tail < shortest and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if min(len(old), len(new)) > MOST_COMPARED_LINES:
        raise TakenAwayError
    changed = [opcode[1:] for opcode in SequenceMatcher(None, old, new).get_opcodes() if opcode[0] != "equal"]
    removed = {line for old_start, old_end, _, _ in changed for line in _not_blank(old[old_start:old_end])}
    added = {line for _, _, start, end in changed for line in _not_blank(new[start:end])}
    if removed & added:  # a line has moved, which is clear only from all the lines that it passed
        changed = [(0, len(old), 0, len(new))]
    return [(head + old_start, head + old_end, head + start, head + end) for old_start, old_end, start, end in changed]


def _beyond_values(removed: list[str], added: list[str]) -> tuple[list[str], list[str]]:
    """Leaves out the pairs of lines that differ only in a clock, an id or a counter."""
    if not removed or not added:
        return removed, added
    return _unpaired(removed, added), _unpaired(added, removed)


def _unpaired(lines: list[str], others: list[str]) -> list[str]:
    partners = Counter(map(without_values, others))
    unpaired = []
    for line in lines:
        partners[without_values(line)] -= 1
        if partners[without_values(line)] < 0:
            unpaired.append(line)
    return unpaired


def _check_replacement(gone: list[str], come: list[str]) -> None:
    """Raises TakenAwayError if the new lines only cut, hide or shorten the old ones."""
    before, after = "\n".join(gone), "\n".join(come)
    lost, gained = differing_middles(without_values(before), without_values(after))
    is_cut = len(come) < len(gone) or (lost.strip() and not gained.strip())
    is_shortened = len(lost) > LEAST_MOVED_CHARS and len(gained) < len(lost) / 2
    is_hidden = len(_GAP_MARK.findall(after)) > len(_GAP_MARK.findall(before))
    if is_cut or is_shortened or is_hidden or len(lost) > MOST_REPLACED_CHARS:
        raise TakenAwayError


def _span(lines: list[str]) -> str:
    first, *rest = lines
    return f"the lines from {quoted(first)} to {quoted(rest[-1])}" if rest else quoted(first)
