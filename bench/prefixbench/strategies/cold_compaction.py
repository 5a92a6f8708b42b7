"""Warm compaction's two rivals. Each sends a transcript in a new request, which shares no prefix."""

from dataclasses import dataclass, field, replace

from pydantic import PositiveInt

from prefixbench.core.messages import Message, split_system, text_of, transcript, user, with_text
from prefixbench.core.requests import Reply, Request
from prefixbench.strategies.base import Host, Share
from prefixbench.strategies.compaction import (
    SUMMARY_END,
    SUMMARY_START,
    Compaction,
    Outcome,
    clipped,
    is_summary,
    tail_start,
    with_newest_user,
)
from prefixbench.strategies.events import EventPath, Fault, WrittenSummary
from prefixbench.strategies.reducers import head_and_tail

HEAD_MESSAGES = 3
MOST_TRANSCRIPT_CHARS = 160_000
SECTIONS = (
    "Task in hand, Aim, Constraints, Actions taken, State now, Under way, Obstacles, Decisions, "
    "Questions answered, Questions open, Files, Work left, Values to keep"
)
MOST_OUTPUT_CHARS = 200
FAN_IN = 4
TRUNCATED_CHARS = 2048


async def _summarise(instruction: str, text: str, max_tokens: int, host: Host) -> Reply:
    room_chars = min(MOST_TRANSCRIPT_CHARS, 2 * (host.context_tokens - max_tokens))
    prompt = f"{instruction}\n\n{head_and_tail(text, room_chars // 2, room_chars // 2)}"
    return await host.ask(Request([user(prompt)], (), max_tokens, fixed_length=False), "summary")


def _summary_message(text: str) -> Message:
    return user(f"{SUMMARY_START}\n{text.strip()}\n{SUMMARY_END}")


def _without_long_output(message: Message) -> Message:
    if message["role"] == "tool" and len(text_of(message)) > MOST_OUTPUT_CHARS:
        return {**message, "content": "[output removed]"}
    return message


@dataclass
class ColdCompaction(Compaction):
    """Hermes Agent's built-in compression: the start and the end stay, and the middle is summarised."""

    tail_messages: PositiveInt = 20  # at least
    _compacted: bool = field(default=False, init=False)

    async def prepare(self, request: Request, host: Host) -> Request:
        request = await super().prepare(request, host)
        system, history = split_system(request.messages)
        if self._compacted and system:
            system[-1] = with_text(system[-1], after="\n\nPart of this conversation has been replaced by a summary.")
        return replace(request, messages=[*system, *history])

    async def compact(self, history: list[Message], host: Host) -> Outcome | None:
        budget = self.tail_tokens or int(0.2 * self.threshold * host.context_tokens)
        end = tail_start(history, host, budget, self.tail_messages)
        start = HEAD_MESSAGES
        while start < end and history[start]["role"] == "tool":
            start += 1
        middle = history[start:end]
        if all(map(is_summary, middle)):
            return None
        cleared = [_without_long_output(message) for message in middle]
        text = "\n".join(transcript(m) if is_summary(m) else clipped(m, 4000, 1500, 1200) for m in cleared)
        target = min(max(2000, sum(map(host.count, middle)) // 5), host.context_tokens // 20, 10_000)
        instruction = (
            f"Below is part of a conversation between a user and an agent. Do not answer it. Summarise it in about "
            f"{target} tokens, merging any earlier summary, under these headings: {SECTIONS}."
        )
        reply = await _summarise(instruction, text, max(2 * target, host.reply_tokens), host)
        if reply.error or not text_of(reply.message).strip():
            return Outcome(None, EventPath.FAILED, Fault.PROVIDER_ERROR if reply.error else Fault.CONTENT_REQUIRED)
        self._compacted = True
        kept = [*history[:start], _summary_message(text_of(reply.message)), *with_newest_user(middle, history[end:])]
        return Outcome(kept, EventPath.SCRIPTED if reply.scripted else EventPath.COLD)


@dataclass
class LcmCompaction(Compaction):
    """hermes-lcm: each compaction adds a summary, four of them merge, and the originals stay in an archive."""

    threshold: Share = 0.7
    tail_messages: PositiveInt = 32  # at least

    async def compact(self, history: list[Message], host: Host) -> Outcome | None:
        end = tail_start(history, host, self.tail_tokens or 0, self.tail_messages)
        tail = with_newest_user(history[:end], history[end:])
        summaries = [message for message in history[:end] if is_summary(message)]
        source = [message for message in history[:end] if not is_summary(message) and message is not tail[0]]
        if not source:
            return None
        for message in source:
            host.archive.put(transcript(message))
        written = await self._escalate(source, host)
        summaries.append(_summary_message(written.text))
        if len(summaries) >= FAN_IN:
            written = await self._escalate(summaries, host)
            summaries = [_summary_message(written.text)]
        return Outcome([*summaries, *tail], written.path, written.reason)

    async def _escalate(self, source: list[Message], host: Host) -> WrittenSummary:
        """Prose, then bullets at half the size, then plain cutting: the first that is shorter than the source."""
        tokens = sum(map(host.count, source))
        text = "\n".join(transcript(m) if is_summary(m) else clipped(m, 2000, 800, 400) for m in source)
        target = min(max(2000, tokens // 5), 12_000, host.context_tokens // 16)
        reason = None
        for form, size, path in (("prose", target, EventPath.COLD), ("bullet points", target // 2, EventPath.BULLETS)):
            instruction = (
                f"Condense this conversation into about {size} tokens of {form}. Keep decisions and exact values."
            )
            reply = await _summarise(instruction, text, 2 * size, host)
            if not reply.error and text_of(reply.message).strip() and host.count(reply.message) < tokens:
                return WrittenSummary(text_of(reply.message), EventPath.SCRIPTED if reply.scripted else path, reason)
            reason = Fault.NOT_SHORTER
        cut = head_and_tail(text, TRUNCATED_CHARS // 2, TRUNCATED_CHARS // 2)
        return WrittenSummary(cut, EventPath.TRUNCATED, reason)
