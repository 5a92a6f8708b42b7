"""Plays conversation scripts against a backend, under an arm's load."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from prefixbench.chat import MESSAGE_FRAME_TOKENS, Conversation, Message, Request, message_tokens
from prefixbench.session import Session, Trial


async def _nothing() -> None:
    return None


async def replay(
    trial: Trial, conversations: Sequence[Conversation], after_turn: Callable[[], Awaitable[None]] = _nothing
) -> None:
    """Unless requests overlap, nothing else is sent while `after_turn` runs."""
    load = trial.arm.load
    waiting = iter(conversations)
    floor: AbstractAsyncContextManager[None] = asyncio.Lock() if load.one_at_a_time else nullcontext()

    async def occupy(seat: int) -> None:
        for conversation in waiting:
            session = Session(trial, conversation.id, seat)
            history: list[Message] = []
            for session.turn, turn in enumerate(conversation.turns):
                pause_s = turn.pause_s if load.pause_s == "scripted" else load.pause_s
                late_s = await session.pause(pause_s if session.turn else 0)
                async with floor:
                    history += turn.inputs
                    length = message_tokens(turn.reply) - MESSAGE_FRAME_TOKENS if load.overlapping else 1
                    request = Request([*conversation.system, *history], conversation.tools, max(1, length))
                    await session.send(await session.prepare(request), turn.reply, late_s=late_s)
                    history.append(turn.reply)
                    await after_turn()
                    if load.one_at_a_time:
                        await asyncio.sleep(0)  # the others queue up, even if the backend never waits

    seats = [asyncio.create_task(occupy(seat)) for seat in range(min(load.concurrency, len(conversations)))]
    try:
        await asyncio.gather(*seats)
    finally:
        for task in seats:
            task.cancel()
        await asyncio.gather(*seats, return_exceptions=True)
