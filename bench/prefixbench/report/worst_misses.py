"""Picks the findings worth reading first, and marks the text that changed in each."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from prefixbench.core.errors import several
from prefixbench.misses.findings import Finding
from prefixbench.report.glossary import cause_in_words

MOST_MISSES = 10
_WORD_OR_SIGN = re.compile(r"\w+|\W")


@dataclass(frozen=True)
class Piece:
    text: str
    is_changed: bool


@dataclass(frozen=True)
class Miss:
    """A finding, in words."""

    title: str
    place: str
    before: list[Piece]
    after: list[Piece]
    fix: str
    findings: int  # how many it stands for


def worst_misses(findings: list[Finding]) -> list[Miss]:
    """Gives the costliest miss of each cause, and then the next costliest while there is room.

    A change that several arms share is shown once.
    """
    alike: dict[tuple[str | None, ...], list[Finding]] = {}
    for finding in findings:
        key = finding["cause"], finding["where"], finding["before"], finding["after"], finding["fix"]
        alike.setdefault(key, []).append(finding)
    first_of_cause: dict[str, list[Finding]] = {}
    for own in alike.values():
        first_of_cause.setdefault(own[0]["cause"], own)
    others = [own for own in alike.values() if own is not first_of_cause[own[0]["cause"]]]
    return [_miss(own) for own in [*first_of_cause.values(), *others][:MOST_MISSES]]


def left_out(findings: list[Finding], shown: list[Miss]) -> int:
    return len(findings) - sum(miss.findings for miss in shown)


def _miss(alike: list[Finding]) -> Miss:
    finding = alike[0]
    loss = several(finding["tokens_lost"], "token")
    if finding["seconds_lost"] is not None:
        loss += f" and {finding['seconds_lost']:.3g} s"
    requests = several(finding["requests"], "request")
    title = f"{cause_in_words(finding['cause'])}: {loss} in {requests} of {finding['arm']}"
    place = f"Worst in {finding['conversation']}, turn {finding['turn']}"
    if finding["where"]:
        place += f": {finding['where']}"
    other_arms = {each["arm"] for each in alike} - {finding["arm"]}
    if other_arms:
        place += f". It also happens in {several(len(other_arms), 'other arm')}"
    before, after = _marked(finding["before"] or "", finding["after"] or "")
    return Miss(title, place, before, after, finding["fix"], len(alike))


def _marked(before: str, after: str) -> tuple[list[Piece], list[Piece]]:
    """Splits both excerpts into the words that they share and those that differ."""
    old_words, new_words = _WORD_OR_SIGN.findall(before), _WORD_OR_SIGN.findall(after)
    matcher = SequenceMatcher(str.isspace, old_words, new_words, autojunk=False)
    old, new = [], []
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if old_end > old_start:
            old.append(Piece("".join(old_words[old_start:old_end]), change != "equal"))
        if new_end > new_start:
            new.append(Piece("".join(new_words[new_start:new_end]), change != "equal"))
    return old, new
