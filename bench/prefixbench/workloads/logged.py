"""A user's own log, or a trace of block hashes, as conversations to replay."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Literal

from pydantic import PositiveInt

from prefixbench.core.alignment import align
from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json, Message, reasoning_of, split_system, text_of, transcript
from prefixbench.core.requests import Call, Reply, Request
from prefixbench.core.writer import NOUNS
from prefixbench.logs.block_trace import is_trace, read_trace
from prefixbench.logs.log import read_log
from prefixbench.workloads.base import CountTokens, Note, Script
from prefixbench.workloads.details import sampled_facts

USABLE_SHARE = 0.85  # of the context; the rest is for the reply and for what strategies add
LEAST_BLOCK_TOKENS = 8
LEAST_BYTES_PER_TOKEN = 3  # where nothing can count tokens


class Logged(Script):
    kind: Literal["log"] = "log"
    path: str
    """A log, a folder of logs or a glob."""
    conversations: PositiveInt | None = None
    """Replay only the first ones. In a block trace, each request is one."""
    turns: PositiveInt | None = None
    """Replay only the first turns of each."""
    block_tokens: PositiveInt | None = None
    """For a block trace: the text for each block. Less than the trace's own size shrinks every prompt."""

    def build(self, note: Note = say) -> list[Conversation]:
        if is_trace(path := Path(self.path).expanduser()):
            calls = self._trace_calls(path, note)
        else:
            log = read_log(self.path)
            calls = log.calls
            for text in log.notes:
                note(text)
        threads: dict[str, list[Call]] = {}
        for call in calls:
            threads.setdefault(call.conversation, []).append(call)
        return [_conversation(name, own[: self.turns]) for name, own in list(threads.items())[: self.conversations]]

    def _trace_calls(self, path: Path, note: Note) -> list[Call]:
        trace = read_trace(path, note)
        size = self.block_tokens or trace.block_tokens

        @cache
        def part(block: int | str, tokens: int) -> Json:
            """Equal hashes give equal text, of about one token for each word."""
            return {"type": "text", "text": " ".join(Random(f"{self.seed} {block}").choices(NOUNS, k=tokens))}

        calls = []
        for number, row in enumerate(trace.rows[: self.conversations]):
            *whole, last = row.hash_ids
            rest = -((len(whole) * trace.block_tokens - row.input_length) * size // trace.block_tokens)
            message: Message = {"role": "user", "content": [*(part(block, size) for block in whole), part(last, rest)]}
            sent_s = row.timestamp and row.timestamp / (1000 if row.chat_id is None else 1)
            calls.append(Call(f"r{number}", Request([message]), Reply(output_tokens=row.output_length), sent_s))
        return calls

    async def fitted(
        self, conversations: list[Conversation], context: int, count: CountTokens, note: Note = say
    ) -> list[Conversation]:
        """Each ends before the first turn whose whole history, or recorded request, would not fit."""
        limit, kept = int(USABLE_SHARE * context), []
        for conversation in conversations:
            if turns := conversation.turns[: await _turns_that_fit(conversation, limit, count)]:
                facts = sampled_facts(turns, Random(f"{self.seed} {conversation.id}")) if len(turns) > 1 else ()
                kept.append(replace(conversation, turns=turns, facts=facts))
        if not kept:
            raise UserError(f"No conversation's first request fits {context:,} tokens: raise server.context.")
        lengths = {conversation.id: len(conversation.turns) for conversation in kept}
        if lost := [n for each in conversations if (n := len(each.turns) - lengths.get(each.id, 0))]:
            note(
                f"{len(lost):,} of {len(conversations):,} conversations pass {limit:,} tokens and end early in every "
                f"arm, which leaves out {sum(lost):,} turns and {len(conversations) - len(kept):,} whole conversations."
            )
        return kept


async def _turns_that_fit(conversation: Conversation, limit_tokens: int, count: CountTokens) -> int:
    """The whole history only grows, so it is searched by halves. A recorded request can outgrow it only by edits."""

    async def fits(request: Request) -> bool:
        size = sum(len(transcript(message).encode()) + 32 for message in request.messages) + len(str(request.tools))
        return size < limit_tokens // 2 or (await count(request) or size / LEAST_BYTES_PER_TOKEN) <= limit_tokens

    async def turn_fits(number: int) -> bool:
        *earlier, turn = conversation.turns[: number + 1]
        history = [message for each in earlier for message in (*each.inputs, each.reply) if message]
        recorded = turn.recorded.request if turn.recorded else Request(())
        whole = replace(recorded, messages=[*(turn.system or ()), *history, *turn.inputs])
        return await fits(whole) and (list(recorded.messages) == whole.messages or await fits(recorded))

    low, high = 0, len(conversation.turns)
    if await turn_fits(high - 1):
        return high
    while low < high - 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await turn_fits(middle - 1) else (low, middle)
    return low


def _conversation(name: str, calls: Sequence[Call]) -> Conversation:
    """The history that an append-only agent would have had: each message once, as it first appeared."""
    parts = [split_system(call.request.messages) for call in calls]
    befores = [[], *(history for _, history in parts)]
    fresh = [_arrived(before, history) for before, (_, history) in zip(befores, parts, strict=False)]
    turns: list[Turn] = []
    counts_single_tokens = math.gcd(*(call.reply.cached_tokens or 0 for call in calls)) < LEAST_BLOCK_TOKENS
    for number, call in enumerate(calls):
        reply: Message | None = call.reply.message
        following = fresh[number + 1] if number + 1 < len(calls) else None
        if following and len(following) > 1 and following[0]["role"] == "assistant":
            reply = following.pop(0)  # as it was sent back
        elif (
            not (text_of(call.reply.message) or "tool_calls" in call.reply.message)
            or following == []
            or (following and ("tool_calls" in call.reply.message) != (following[0]["role"] == "tool"))
        ):
            reply = None
        turn = Turn(tuple(fresh[number]), reply, _pause_s(calls, number), tuple(parts[number][0]), recorded=call)
        if counts_single_tokens and number + 1 < len(calls):
            turn = replace(turn, matched_tokens=_matched_tokens(call, calls[number + 1]))
        turns.append(turn)
    return Conversation(name, tuple(parts[0][0]), tuple(calls[0].request.tools), tuple(turns), start_s=calls[0].sent_s)


def _matched_tokens(call: Call, following: Call) -> int | None:
    """A server's parser may trim or respell what the model wrote. Then the next hit ends inside the reply."""
    logged, cached_tokens = call.reply, following.reply.cached_tokens
    if cached_tokens is None or logged.prompt_tokens is None or logged.output_tokens is None:
        return None
    if reasoning_of(logged.message) or "</think>" in text_of(logged.message):
        return None  # the template may be the cause, and a replay can try another
    matched_tokens = cached_tokens - logged.prompt_tokens
    return matched_tokens if 0 <= matched_tokens < logged.output_tokens - 1 else None


def _arrived(before: list[Message], after: list[Message]) -> list[Message]:
    """The newest messages that the earlier request lacked. They may stand before a task that is repeated last."""
    edits = align(before, after)
    if not edits:
        return []
    last = edits[-1]
    if not last.same_message:
        return list(last.new) if last.end == len(after) or not last.old else []
    old, new = text_of(last.old[0]), text_of(last.new[0])
    is_newest = last.end == len(after) and last.new[0]["role"] == "user"
    return [{"role": "user", "content": new.removeprefix(old)}] if is_newest and new != old else []


def _pause_s(calls: Sequence[Call], number: int) -> float:
    call, previous = calls[number], calls[number - 1]
    if call.pause_s is not None:
        return call.pause_s
    if not number or call.sent_s is None or previous.sent_s is None:
        return 0.0
    return max(0.0, call.sent_s - previous.sent_s - (previous.reply.total_s or 0))
