"""Finds the conversations of a log, and the side requests among them."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

from prefixbench.core.messages import Message, functions_of, split_system, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Call
from prefixbench.core.similarity import only_values_differ, same_role
from prefixbench.logs.base import Log
from prefixbench.logs.side_requests import Thread, is_errand, mark_sides_of_log, mark_sides_of_session

MOST_CANDIDATES = 64  # conversations remembered for each message, so that "continue" costs no more than others
MOST_COMPARED = 8  # conversations whose text is compared with a request's
OPENING_CHARS = 200
TAIL_CHARS = 120
LEAST_TAIL_CHARS = 12
_NO_DIGITS = str.maketrans("", "", "0123456789")


def thread(calls: Sequence[Call], log: Log) -> None:
    """Names the conversation of each call that has none, and gives side requests conversations of their own."""
    sessions: defaultdict[str, list[Call]] = defaultdict(list)
    for call in calls:
        if call.kind == "side":  # its log says so
            call.conversation = log.unique(f"{call.conversation}/side" if call.conversation else "side")
        else:
            sessions[call.conversation].append(call)
    for session, own in sessions.items():
        if session and all(_only_grew(*pair) for pair in pairwise(own)):
            continue
        threads = _Threader().threads(own)
        if session:
            mark_sides_of_session(threads)
        else:
            mark_sides_of_log(threads)
        for each in threads:
            if each.is_side:
                name = log.unique(f"{session}/side" if session else "side")
            else:
                name = session or log.unique("thread")
            for call in each.calls:
                call.conversation = name
                if each.is_side:
                    call.kind = "side"


def _only_grew(previous: Call, call: Call) -> bool:
    known = previous.request.messages
    return call.request.messages[: len(known)] == known


class _Threader:
    """A request continues the earlier one with which it shares most messages beyond the system prompt.

    If that one has been continued already, the request starts a conversation that branches from it.
    """

    def __init__(self) -> None:
        self._threads: list[Thread] = []
        self._marks_by_id: dict[int, int] = {}
        self._holders: defaultdict[int, deque[Thread]] = defaultdict(lambda: deque(maxlen=MOST_CANDIDATES))
        self._by_history: defaultdict[int, deque[tuple[Call, Thread]]] = defaultdict(lambda: deque(maxlen=4))
        self._by_opening: defaultdict[str, deque[Thread]] = defaultdict(lambda: deque(maxlen=MOST_COMPARED))
        self._last_text: dict[Thread, str] = {}  # backwards, and without digits

    def threads(self, calls: Sequence[Call]) -> list[Thread]:
        for number, call in enumerate(calls):
            self._place(number, call)
        return sorted(self._threads, key=lambda each: each.numbers[0])

    def _mark(self, message: Message) -> int:
        """Gives one number to versions that differ in white space, reasoning or call ids."""
        if id(message) not in self._marks_by_id:
            texts = [text_of(message), *(f["name"] + f["arguments"] for f in functions_of(message))]
            self._marks_by_id[id(message)] = hash((message["role"], "".join("".join(texts).split())))
        return self._marks_by_id[id(message)]

    def _place(self, number: int, call: Call) -> None:
        history = split_system(call.request.messages)[1]
        marks = list(map(self._mark, history))
        chain, contained_chain, contained_length = 0, None, 0
        for length, mark in enumerate(marks, 1):
            chain = hash((chain, mark))
            if chain in self._by_history:
                contained_chain, contained_length = chain, length
        contained = None  # the longest earlier request whose whole history this one begins with
        if contained_chain is not None:
            equals = self._by_history[contained_chain]
            contained = next((e for e in reversed(equals) if same_role(e[0].request, call.request)), equals[-1])
        best = self._closest(call, marks, contained, contained_length)
        if best and not self._carries_on(best.calls[-1], call, history):
            best = None
        best = best or self._grown_message(call, history) or self._edited_opening(call, history)
        if best is None:
            if contained and same_role(contained[0].request, call.request):
                call.branched_from = call.branched_from or contained[0].request
            best = Thread([], [])
            self._threads.append(best)
        present = {*marks, self._mark(call.reply.message)}
        for mark in present - best.marks:
            self._holders[mark].append(best)
        best.marks = present
        best.calls.append(call)
        best.numbers.append(number)
        self._last_text.pop(best, None)
        if marks:
            self._by_history[chain].append((call, best))
            self._by_opening[text_of(history[-1])[:OPENING_CHARS]].append(best)

    def _closest(
        self, call: Call, marks: list[int], contained: tuple[Call, Thread] | None, length: int
    ) -> Thread | None:
        present, best, shared = set(marks), None, 0
        if contained:
            earlier, holder = contained
            self._set_errands_aside(holder, earlier, present)
            best = holder if holder.calls[-1] is earlier else None
            # A reply that comes back shows which of several equal requests is continued.
            shared = len(set(marks[:length])) + bool(best and self._mark(earlier.reply.message) in present)
        # Only a conversation that shares a later message can beat one that is contained whole.
        later = marks[length - 1 :] if best else marks
        votes = Counter(each for mark in set(later) for each in dict.fromkeys(self._holders.get(mark, ())))
        for candidate, _ in votes.most_common(4):
            count = len(candidate.marks & present)
            if count > shared and not candidate.is_side:
                best, shared = candidate, count
        return best

    def _set_errands_aside(self, holder: Thread, earlier: Call, present: set[int]) -> None:
        """Takes the last request out of a conversation that goes on from the one before it, if it was an errand."""
        if len(holder.calls) < 2 or holder.calls[-2] is not earlier:
            return
        last = holder.calls[-1]
        if self._mark(last.request.messages[-1]) not in present and is_errand(last, earlier):
            last.branched_from = earlier.request if same_role(last.request, earlier.request) else None
            self._threads.append(Thread([holder.calls.pop()], [holder.numbers.pop()], is_side=True))

    def _carries_on(self, previous: Call, call: Call, history: list[Message]) -> bool:
        """Tells a next turn from a request that only quotes the question, or has the same examples."""
        before = split_system(previous.request.messages)[1]
        old_replies, replies = _reply_places(before), _reply_places(history)
        if len(replies) > len(old_replies):
            return True
        if not replies and not same_role(previous.request, call.request):
            return False
        if len(replies) < len(old_replies):
            return True
        asked = before[old_replies[-1] + 1 :] if old_replies else before
        answered = history[: replies[-1]] if replies else []
        asks = history[replies[-1] + 1 :] if replies else history
        if list(map(self._mark, asked)) == list(map(self._mark, asks[: len(asked)])):
            return True
        # A window has moved on if what was asked last time has its reply by now.
        latest = [text_of(message) for message in answered[-MOST_COMPARED:]]
        return any(text_of(message).startswith(text) for message in asked for text in latest if text)

    def _grown_message(self, call: Call, history: list[Message]) -> Thread | None:
        """Finds the conversation whose last message this one repeats and adds to, as it holds the whole history."""
        if not history:
            return None
        text = text_of(history[-1])
        backwards = text.translate(_NO_DIGITS)[::-1]
        same_opening = self._by_opening.get(text[:OPENING_CHARS], ())
        for each in dict.fromkeys([*reversed(same_opening), *reversed(self._threads[-MOST_COMPARED:])]):
            previous = each.calls[-1].request
            if each.is_side or len(previous.messages) != len(call.request.messages):
                continue
            if each not in self._last_text:
                self._last_text[each] = text_of(previous.messages[-1]).translate(_NO_DIGITS)[::-1]
            closing = common_prefix(self._last_text[each], backwards)  # an instruction that ends both
            tail = self._last_text[each][closing : closing + TAIL_CHARS]
            repeated = len(tail) >= LEAST_TAIL_CHARS and backwards.find(tail, closing + LEAST_TAIL_CHARS) >= 0
            if repeated and same_role(previous, call.request):
                return each
        return None

    def _edited_opening(self, call: Call, history: list[Message]) -> Thread | None:
        """Finds the lone question that this second turn goes on from, though a reminder or a clock in it changed."""
        if _reply_places(history) != [1] or not text_of(history[0]):
            return None
        question = text_of(history[0])
        for each in reversed(self._threads[-MOST_COMPARED:]):
            previous = each.calls[-1].request
            before = split_system(previous.messages)[1]
            if each.is_side or len(before) != 1 or not same_role(previous, call.request):
                continue
            if text_of(before[0]).startswith(question) or only_values_differ(text_of(before[0]), question):
                return each
        return None


def _reply_places(history: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(history) if message["role"] == "assistant"]
