"""Warm compaction: the summary is asked for at the end of the request that the server has just cached."""

from dataclasses import dataclass, field, replace
from itertools import takewhile

from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import (
    Message,
    assistant,
    split_system,
    system_message,
    text_of,
    user,
    without_reasoning,
)
from prefixbench.core.requests import CacheUse, Reply, Request
from prefixbench.strategies import handoff
from prefixbench.strategies.base import Host
from prefixbench.strategies.compaction import (
    SUMMARY_END,
    SUMMARY_START,
    Compaction,
    Outcome,
    clipped,
    is_real_user,
    is_summary,
    tail_start,
    with_newest_user,
)
from prefixbench.strategies.events import EventPath, Fault, WrittenSummary
from prefixbench.strategies.reducers import head_and_tail

MOST_QUOTED_CHARS = 24_000
MOST_TRANSCRIPT_CHARS = 32_000


@dataclass(frozen=True)
class Capture:
    """The last exchange that the server has cached."""

    shown: list[Message]  # the history as this strategy passed it on
    sent: Request
    reply: Reply


@dataclass
class WarmCompaction(Compaction):
    """Old messages become a handoff note, written on top of the cached conversation."""

    focus: str = ""  # a topic that the note should dwell on
    cache: CacheUse = "use"  # the other values are controls
    _shown: list[Message] = field(default_factory=list, init=False)
    _capture: Capture | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.needs_second_slot = self.cache == "wrong_slot"

    async def prepare(self, request: Request, host: Host) -> Request:
        request = await super().prepare(request, host)
        self._shown = split_system(request.messages)[1]
        return request

    def observe(self, sent: Request, reply: Reply) -> None:
        if not reply.error:
            self._capture = Capture(self._shown, sent, reply)

    def _tail_budget(self, host: Host) -> int:
        usual = min(25_000, max(10_000, host.context_tokens // 40))
        return min(self.tail_tokens or usual, int(self.threshold * host.context_tokens / 2))

    async def compact(self, history: list[Message], host: Host) -> Outcome | None:
        start = tail_start(history, host, self._tail_budget(host))
        if start:
            start = next((i for i in range(start, len(history)) if is_real_user(history[i])), start)
        removed = history[:start]
        tail = with_newest_user(removed, history[start:])
        removed = [message for message in removed if message is not tail[0]]
        if all(map(is_summary, removed)):
            return None
        quote_chars = min(MOST_QUOTED_CHARS, int(2.4 * self._tail_budget(host)))
        note = await self._note(history, removed, quote_chars // 3, host)
        body = "\n\n".join([SUMMARY_START, note.text, *_quotes(removed, quote_chars), SUMMARY_END])
        header = user(
            f"{SUMMARY_START} The host has shortened this conversation. The next message stands for its start."
        )
        opening = [header, assistant(body)] if tail[0]["role"] == "user" else [user(body)]
        return Outcome([*opening, *tail], note.path, note.reason)

    async def _note(
        self, history: list[Message], removed: list[Message], earlier_chars: int, host: Host
    ) -> WrittenSummary:
        """Writes the note on the warm cache, or else in a new request, or else without a model."""
        instruction = handoff.INSTRUCTION + (f"\nGive most room to: {self.focus}" if self.focus else "")
        warm = self._warm_request(history, instruction, host)
        if isinstance(warm, Request):
            reply = await host.ask(warm, "summary")
            reason = handoff.rejection(reply)
            if reason is None:
                return WrittenSummary(handoff.note_of(reply), EventPath.SCRIPTED if reply.scripted else EventPath.WARM)
        else:
            reason = warm

        earlier = next((text_of(message) for message in reversed(removed) if is_summary(message)), "")
        earlier = head_and_tail(earlier, earlier_chars, 0)
        system = system_message(f"{instruction}\nEnd with the line: {handoff.LAST_LINE}")
        text = _transcript(history, earlier, min(MOST_TRANSCRIPT_CHARS, host.context_tokens * 3 // 2))
        limit = min(2048, host.reply_tokens)
        reply = await host.ask(Request([system, user(text)], (), limit, fixed_length=False), "summary")
        note = handoff.note_of(reply)
        fault = handoff.rejection(reply)
        if not fault and not reply.scripted and not note.endswith(handoff.LAST_LINE):
            fault = Fault.LAST_LINE_MISSING
        if fault:
            return WrittenSummary(handoff.fixed_note(removed, earlier), EventPath.FIXED, f"{reason}, then {fault}")
        path = EventPath.SCRIPTED_FALLBACK if reply.scripted else EventPath.FALLBACK
        return WrittenSummary(note.removesuffix(handoff.LAST_LINE).strip(), path, reason)

    def _warm_request(self, history: list[Message], instruction: str, host: Host) -> Request | Fault:
        """The last request unchanged, with what came after it. Otherwise why there is none."""
        if self._capture is None:
            return Fault.NO_CAPTURE
        shown, sent, reply = self._capture.shown, self._capture.sent, self._capture.reply
        newer = history[len(shown) :]
        results = list(takewhile(lambda message: message["role"] == "tool", newer[1:]))
        calls = [call["id"] for call in reply.message.get("tool_calls") or ()]
        if (
            history[: len(shown) - 1] != shown[:-1]
            or newer[:1] != [reply.message]
            or sorted(calls) != sorted(result.get("tool_call_id", "") for result in results)
            or any(message["role"] != "user" for message in newer[1 + len(results) :])
        ):
            return Fault.HISTORY_CHANGED
        added = [without_reasoning(message) for message in (reply.message, *results)]
        return self._fitting(sent, reply, [*sent.messages, *added, user(instruction)], host)

    def _fitting(self, sent: Request, reply: Reply, messages: list[Message], host: Host) -> Request | Fault:
        added_tokens = sum(map(host.count, messages)) - sum(map(host.count, sent.messages))
        if (reply.prompt_tokens or request_tokens(sent)) + 1.1 * added_tokens + host.reply_tokens > host.context_tokens:
            return Fault.CAPACITY
        return replace(sent, messages=messages, max_tokens=host.reply_tokens, fixed_length=False, cache=self.cache)


@dataclass
class WarmBypassed(WarmCompaction):
    """A control: the same request for the note, with the cache turned off."""

    cache: CacheUse = "bypass"


@dataclass
class WarmWrongSlot(WarmCompaction):
    """A control: the same request for the note, sent to another llama.cpp slot."""

    cache: CacheUse = "wrong_slot"


def _quotes(removed: list[Message], total_chars: int) -> list[str]:
    """The removed user messages, chosen newest first and shown oldest first."""
    quotes: list[str] = []
    each_chars = total_chars // 6
    for message in filter(is_real_user, reversed(removed)):
        text = text_of(message)[:each_chars]
        total_chars -= len(text)
        if total_chars < 0:
            break
        quotes.append(handoff.quoted(text))
    return ["The user's earlier messages:", *reversed(quotes)] if quotes else []


def _transcript(history: list[Message], earlier_summary: str, total_chars: int) -> str:
    """For the auxiliary summariser: the earlier summary, the first user message, then the newest messages that fit."""
    first = next(filter(is_real_user, history), None)
    opening = [earlier_summary, clipped(first, total_chars // 16, total_chars // 16, 0) if first else ""]
    room, newest = total_chars - sum(map(len, opening)), []
    for message in reversed(history):
        if message is not first and not is_summary(message):
            half = 500 if message["role"] == "tool" else 2000
            text = clipped(message, half, half, 300)
            room -= len(text)
            if room < 0:
                break
            newest.append(text)
    return "\n".join(filter(None, [*opening, *reversed(newest)]))
