"""Finds the conversations of requests that name none."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from prefixbench.chat import Call, Message, functions_of, split_system, text_of
from prefixbench.logs.base import Log

MOST_CANDIDATES = 64  # conversations remembered for each message, so that "continue" costs no more than others


@dataclass(eq=False)
class _Thread:
    id: str
    last: Call
    marks: set[int]  # of the last request's messages, and of its reply


def thread(calls: Sequence[Call], log: Log) -> None:
    """A request continues the earlier one with which it shares most messages beyond the system prompt.

    If that one has been continued already, the request starts a conversation that branches from it.
    """
    marks_by_id: dict[int, int] = {}

    def mark(message: Message) -> int:
        """Alike for versions that differ in white space, reasoning or call ids."""
        if id(message) not in marks_by_id:
            texts = [text_of(message), *(f["name"] + f["arguments"] for f in functions_of(message))]
            marks_by_id[id(message)] = hash((message["role"], "".join("".join(texts).split())))
        return marks_by_id[id(message)]

    holders: defaultdict[int, deque[_Thread]] = defaultdict(lambda: deque(maxlen=MOST_CANDIDATES))
    by_history: dict[int, tuple[Call, _Thread]] = {}
    for call in (call for call in calls if not call.conversation):
        marks = list(map(mark, split_system(call.request.messages)[1]))
        present, chain, contained, shared = set(marks), 0, None, 0
        for length, each in enumerate(marks, 1):
            if (chain := hash((chain, each))) in by_history:
                contained, shared = by_history[chain], length
        best = contained[1] if contained and contained[1].last is contained[0] else None
        if contained:  # a reply that comes back shows which of several equal requests is continued
            shared = len(set(marks[:shared])) + bool(best and mark(best.last.reply.message) in present)
        # Only a conversation that shares a later message can beat one that is contained whole.
        later = marks[shared - 1 :] if contained and best else marks
        for candidate, _ in Counter(t for each in set(later) for t in dict.fromkeys(holders.get(each, ()))).most_common(
            4
        ):
            if (count := len(candidate.marks & present)) > shared:
                best, shared = candidate, count
        if best is None:
            call.branched_from = contained[0].request if contained else None
            best = _Thread(log.unique("thread"), call, set())
        present.add(mark(call.reply.message))
        for each in present - best.marks:
            holders[each].append(best)
        call.conversation, best.last, best.marks = best.id, call, present
        if marks:
            by_history[chain] = call, best
