"""Finds the arms of a run folder whose lines were doubled or lost, as by a bad copy or merge."""

from collections import Counter, defaultdict
from pathlib import Path

from prefixbench.results.files import FILES, read_lines
from prefixbench.results.ledger_lines import Entry
from prefixbench.results.lines import Event, FactScore, Line, PassResult, Record, TaskScore, TextScore

Place = tuple[str, int]  # an arm and a repeat
_COUNTED: tuple[type[Line], ...] = (Record, Event, FactScore, TextScore, TaskScore, Entry)


def damage(folder: Path) -> dict[Place, str]:
    """Says, for each damaged repeat of an arm, what is wrong with it."""
    found: dict[Place, str] = {}
    ended: dict[Place, PassResult] = {}
    for result in read_lines(folder, PassResult):
        if (result.arm, result.repeat) in ended:
            found[result.arm, result.repeat] = f"{FILES[PassResult]} lists it twice"
        ended[result.arm, result.repeat] = result
    counts: dict[type[Line], Counter[Place]] = {}
    for kind in _COUNTED:
        lines = read_lines(folder, kind)
        counts[kind] = Counter((line.arm, line.repeat) for line in lines)
        found |= _misnumbered([line for line in lines if isinstance(line, Record | Entry)], ended)
    for place, result in ended.items():
        for kind in _COUNTED:
            written, present = result.lines.get(FILES[kind], 0), counts[kind][place]
            if result.lines and present != written:
                found[place] = f"{FILES[kind]} has {present:,} of its lines, where {written:,} were written"
        if counts[Entry][place] > counts[Record][place]:  # format 1 kept no count of its lines
            found.setdefault(place, f"{FILES[Record]} has fewer of its requests than {FILES[Entry]}")
    return found


def _misnumbered(lines: list[Record | Entry], ended: dict[Place, PassResult]) -> dict[Place, str]:
    """Requests are numbered from 0, with no gap unless the arm broke off."""
    by_place: defaultdict[Place, list[Record | Entry]] = defaultdict(list)
    for line in lines:
        by_place[line.arm, line.repeat].append(line)
    found = {}
    for place, own in by_place.items():
        distinct = {(line.number, line.conversation, line.turn, line.kind) for line in own}
        is_whole = isinstance(own[0], Record) and place in ended and ended[place].status == "ok"
        if len(distinct) < len(own):
            found[place] = f"{FILES[type(own[0])]} has some of its lines twice"
        elif is_whole and max(line.number for line in own) >= len(own):
            found[place] = f"{FILES[Record]} lacks some of its lines"
    return found
