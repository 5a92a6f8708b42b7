"""TokenPilot's baselines. Here a turn is an assistant message with its tool results."""

from dataclasses import dataclass, field, replace

from pydantic import PositiveInt

from prefixbench.core.messages import (
    Message,
    split_system,
    system_message,
    text_of,
    transcript,
    user,
    with_text,
)
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Share, Strategy
from prefixbench.strategies.events import EventKind, EventPath, Fault
from prefixbench.strategies.reducers import head_and_tail
from prefixbench.strategies.six_modes import window

SUMMARY_AT = 0.8  # of the trigger
SUMMARY_INSTRUCTION = (
    "Summarise this part of an agent's conversation for the agent itself. Keep every decision, result, "
    "identifier and open question that later work may need."
)


@dataclass
class KeepLastN(Strategy):
    """Once the whole history passes a threshold, only the task and the last turns are sent."""

    turns: PositiveInt = 5
    threshold: Share = 0.4
    announce: bool = True  # the original counts the dropped turns in the system prompt, which breaks the cache

    async def prepare(self, request: Request, host: Host) -> Request:
        system, history = split_system(request.messages)
        task = [history.pop(0)] if history and history[0]["role"] == "user" else []
        starts = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        dropped = len(starts) - self.turns
        if dropped <= 0:
            return request
        fullness = sum(map(host.count, request.messages)) / (self.threshold * host.context_tokens)
        summary = await self.summary([*task, *history[: starts[dropped]]], fullness, host)
        if fullness <= 1:
            return request
        if self.announce and system:
            system[-1] = with_text(system[-1], after=f"\n\n{dropped} earlier turns are no longer shown.")
        return replace(request, messages=[*system, *task, *summary, *window(history, starts[dropped])])

    async def summary(self, older: list[Message], fullness: float, host: Host) -> list[Message]:
        return []


@dataclass
class Summary(KeepLastN):
    """Like keep_last_n, with one summary that is written shortly before the threshold and then reused."""

    _summary: list[Message] | None = field(default=None, init=False)

    async def summary(self, older: list[Message], fullness: float, host: Host) -> list[Message]:
        if self._summary is None and fullness > SUMMARY_AT:
            text = head_and_tail("\n".join(map(transcript, older)), host.context_tokens // 2, host.context_tokens)
            messages = [system_message(SUMMARY_INSTRUCTION), user(text)]
            reply = await host.ask(Request(messages, (), host.reply_tokens, fixed_length=False), "summary")
            written = "" if reply.error else text_of(reply.message).strip()
            if written:
                self._summary = [user(f"Summary of earlier turns:\n{written}")]
                host.note(EventKind.COMPACTION, EventPath.SCRIPTED if reply.scripted else EventPath.COLD, None, 0)
            else:
                self._summary = []
                host.note(EventKind.COMPACTION, EventPath.KEEP_LAST_N, Fault.NO_SUMMARY, 0)
        return self._summary or []
