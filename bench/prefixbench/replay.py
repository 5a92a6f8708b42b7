"""Plays conversation scripts against a backend, under an arm's load."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from prefixbench.chat import (
    MESSAGE_FRAME_TOKENS,
    Conversation,
    Message,
    Need,
    Request,
    Turn,
    message_tokens,
    tool_call,
    tool_result,
)
from prefixbench.retention import Ending, prompt_text
from prefixbench.session import Session, Trial
from prefixbench.strategies.archive import RECOVERY

MOST_LOOKUPS = 3  # a re-read can itself come back shortened


async def _nothing() -> None:
    return None


async def replay(
    trial: Trial, conversations: Sequence[Conversation], after_turn: Callable[[], Awaitable[None]] = _nothing
) -> list[Ending]:
    """Unless requests overlap, nothing else is sent while `after_turn` runs."""
    load = trial.arm.load
    waiting = iter(conversations)
    endings: list[Ending] = []
    floor: AbstractAsyncContextManager[None] = asyncio.Lock() if load.one_at_a_time else nullcontext()

    async def occupy(seat: int) -> None:
        for conversation in waiting:
            session = Session(trial, conversation.id, seat)
            history: list[Message] = []
            for session.turn, turn in enumerate(conversation.turns):
                pause_s = turn.pause_s if load.pause_s == "scripted" else load.pause_s
                late_s = await session.pause(pause_s if session.turn else 0)
                async with floor:
                    request = await _play_turn(session, conversation, turn, history, late_s)
                    await after_turn()
                    if load.one_at_a_time:
                        await asyncio.sleep(0)  # the others queue up, even if the backend never waits
            if conversation.facts:
                endings.append(Ending(session, conversation, request))

    seats = [asyncio.create_task(occupy(seat)) for seat in range(min(load.concurrency, len(conversations)))]
    try:
        await asyncio.gather(*seats)
    finally:
        for task in seats:
            task.cancel()
        await asyncio.gather(*seats, return_exceptions=True)
    return endings


async def _play_turn(
    session: Session, conversation: Conversation, turn: Turn, history: list[Message], late_s: float
) -> Request:
    def length(reply: Message) -> int:
        return max(1, message_tokens(reply) - MESSAGE_FRAME_TOKENS) if session.trial.arm.load.overlapping else 1

    async def prepare() -> Request:
        return await session.prepare(Request([*(turn.system or conversation.system), *history], conversation.tools))

    history += turn.inputs
    request = await prepare()
    for attempt in range(MOST_LOOKUPS):
        if not turn.need or turn.need.detail in prompt_text(request):
            break
        # The model would spend a request on fetching what it lacks.
        call, result = _lookup(turn.need, request, session, f"r{session.turn:07}{attempt}")
        await session.send(request.generating(length(call)), call, "recovery")
        history += [call, result]
        request = await prepare()
    await session.send(request.generating(length(turn.reply)), turn.reply, late_s=late_s)
    history.append(turn.reply)
    return request


def _lookup(need: Need, request: Request, session: Session, call_id: str) -> tuple[Message, Message]:
    """A recovery call if the prompt shows the key, else the original call again."""
    archive, text = session.host.archive, prompt_text(request)
    key = next((key for key, original in archive.items() if need.detail in original and key in text), None)
    if key and any(tool["function"]["name"] == RECOVERY for tool in request.tools):
        session.host.note("lookup", "recovery", None, 0)
        return tool_call(call_id, RECOVERY, {"key": key}), tool_result(call_id, archive.recover({"key": key}))
    session.host.note("lookup", "re-read", None, 0)
    return tool_call(call_id, need.tool, need.arguments), tool_result(call_id, need.output)
