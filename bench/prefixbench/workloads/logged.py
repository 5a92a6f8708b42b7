"""A user's own log, or a trace of block hashes, as conversations to replay."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import UserError, several
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Json, Message, transcript
from prefixbench.core.requests import Call, Reply, Request
from prefixbench.core.writer import NOUNS
from prefixbench.workloads.base import BaseWorkload, CountTokens, Note
from prefixbench.workloads.copies import filled
from prefixbench.workloads.details import sampled_facts
from prefixbench.workloads.log_script import conversations_of, replace_attachments

USABLE_SHARE = 0.85  # of the context; the rest is for the reply and for what strategies add
ESTIMATE_MARGIN = 1.25
CONTEXT_STEP_TOKENS = 4096
LEAST_BYTES_PER_TOKEN = 3  # where nothing can count tokens


class Logged(BaseWorkload):
    kind: Literal["log"] = "log"
    path: str
    """A log, a folder of logs or a glob."""
    conversations: PositiveInt | None = None
    """Replay only the first ones. In a block trace, each request is one."""
    fill_to: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Add copies until there are this many conversations. A copy shares only the system prompt and tools."""
    turns: PositiveInt | None = None
    """Replay only the first turns of each."""
    block_tokens: PositiveInt | None = None
    """For a block trace: the text for each block. Less than the trace's own size shrinks every prompt."""
    server: str | None = None
    """The engine that answered, for a log of the Responses or Messages API that does not say."""
    attachments: Literal["stand_in", "send"] = "stand_in"
    """Whether images and other parts that are not text become a few words, or are sent to a model that takes them."""

    def build(self, note: Note = say) -> list[Conversation]:
        # The importers load only here, so that reading a config stays quick.
        from prefixbench.logs.block_trace import is_trace

        path = Path(self.path).expanduser()
        calls = self._trace_calls(path, note) if is_trace(path) else self._log_calls(note)
        conversations = conversations_of(calls)[: self.conversations]
        conversations = [replace(each, turns=each.turns[: self.turns]) for each in conversations]
        return filled(conversations, self.fill_to or 0)

    def _log_calls(self, note: Note) -> list[Call]:
        from prefixbench.logs.log import read_log

        log = read_log(self.path, self.server)
        for text in log.notes:
            note(text)
        replaced = replace_attachments(log.calls) if self.attachments == "stand_in" else 0
        if replaced:
            note(
                f"A few words stand in for {several(replaced, 'image or other attachment')}, so prompts are shorter "
                "than they were. For a model that takes them, set workload.attachments to send."
            )
        return log.calls

    def context_tokens(self, conversations: Sequence[Conversation]) -> int:
        """Gives a context in which no turn has to be left out."""
        most_tokens = 0.0
        for conversation in conversations:
            requests = [_whole_history(conversation, len(conversation.turns) - 1)]
            for turn in conversation.turns:
                calls = [call for call in (turn.recorded, *turn.calls_before, *turn.calls_after) if call]
                requests += [call.request for call in calls]
            longest = max(requests, key=request_tokens)
            most_tokens = max(most_tokens, ESTIMATE_MARGIN * request_tokens(longest), _size_bytes(longest) / 2.5)
        return math.ceil(most_tokens / USABLE_SHARE / CONTEXT_STEP_TOKENS) * CONTEXT_STEP_TOKENS

    def _trace_calls(self, path: Path, note: Note) -> list[Call]:
        from prefixbench.logs.block_trace import read_trace

        trace = read_trace(path, note)
        size = self.block_tokens or trace.block_tokens

        @cache
        def part(block: int | str, tokens: int) -> Json:
            """Equal hashes give equal text, of about one token for each word."""
            return {"type": "text", "text": " ".join(Random(f"{self.seed} {block}").choices(NOUNS, k=tokens))}

        calls = []
        for number, row in enumerate(trace.rows[: self.conversations]):
            *whole, last = row.hash_ids
            last_tokens = row.input_length - len(whole) * trace.block_tokens
            rest = math.ceil(last_tokens * size / trace.block_tokens)
            message: Message = {"role": "user", "content": [*(part(block, size) for block in whole), part(last, rest)]}
            sent_s = row.timestamp and row.timestamp / (1000 if row.chat_id is None else 1)
            calls.append(Call(f"r{number}", Request([message]), Reply(output_tokens=row.output_length), sent_s))
        return calls

    async def fitted(
        self, conversations: list[Conversation], context: int, count: CountTokens, note: Note = say
    ) -> list[Conversation]:
        """Each ends before the first turn whose whole history, or recorded request, would not fit."""
        limit, kept = int(USABLE_SHARE * context), []
        lost_turns = []
        for conversation in conversations:
            turns = conversation.turns[: await _turns_that_fit(conversation, limit, count)]
            if len(turns) < len(conversation.turns):
                lost_turns.append(len(conversation.turns) - len(turns))
            if turns:
                facts = sampled_facts(turns, Random(f"{self.seed} {conversation.id}")) if len(turns) > 1 else ()
                kept.append(replace(conversation, turns=turns, facts=facts))
        if not kept:
            raise UserError(f"No conversation's first request fits {context:,} tokens: raise server.context.")
        if lost_turns:
            note(
                f"{len(lost_turns):,} of {len(conversations):,} conversations pass {limit:,} tokens and end early in "
                f"every arm, which leaves out {sum(lost_turns):,} turns and {len(conversations) - len(kept):,} whole "
                "conversations: raise server.context."
            )
        return kept


def _whole_history(conversation: Conversation, number: int) -> Request:
    """Gives a turn's request as it would be if the agent had only appended."""
    *earlier, turn = conversation.turns[: number + 1]
    history = [message for each in earlier for message in (*each.inputs, each.reply) if message]
    recorded = turn.recorded.request if turn.recorded else Request(())
    return replace(recorded, messages=[*(turn.system or ()), *history, *turn.inputs])


def _size_bytes(request: Request) -> int:
    return sum(len(transcript(message).encode()) + 32 for message in request.messages) + len(str(request.tools))


async def _turns_that_fit(conversation: Conversation, limit_tokens: int, count: CountTokens) -> int:
    """The whole history only grows, so it is searched by halves. A recorded request can outgrow it only by edits."""

    async def fits(request: Request) -> bool:
        size_bytes = _size_bytes(request)
        if size_bytes < limit_tokens // 2:
            return True
        return (await count(request) or size_bytes / LEAST_BYTES_PER_TOKEN) <= limit_tokens

    async def turn_fits(number: int) -> bool:
        whole, recorded = _whole_history(conversation, number), conversation.turns[number].recorded
        if not await fits(whole):
            return False
        return not recorded or list(recorded.request.messages) == whole.messages or await fits(recorded.request)

    low, high = 0, len(conversation.turns)
    if await turn_fits(high - 1):
        return high
    while low < high - 1:
        middle = (low + high) // 2
        if await turn_fits(middle - 1):
            low = middle
        else:
            high = middle
    return low
