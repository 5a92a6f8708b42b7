"""Plays conversation scripts against a backend, under an arm's load."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace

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
from prefixbench.records import Trajectory
from prefixbench.retention import Ending, prompt_text
from prefixbench.session import Session, Trial
from prefixbench.strategies.archive import RECOVERY
from prefixbench.traffic import arrivals, side_traffic

MOST_LOOKUPS = 3  # a re-read can itself come back shortened
Floor = AbstractAsyncContextManager[None]


async def _nothing() -> None:
    return None


async def replay(
    trial: Trial, conversations: Sequence[Conversation], after_turn: Callable[[], Awaitable[None]] = _nothing
) -> list[Ending]:
    """Gives the conversations whose facts are still to be asked for.

    Unless requests overlap, nothing else is sent while `after_turn` runs.
    """
    seats = trial.arm.load.seats(len(conversations))
    free_seats: asyncio.LifoQueue[int] = asyncio.LifoQueue()
    for seat in reversed(range(seats)):
        free_seats.put_nowait(seat)
    floor: Floor = asyncio.Lock() if trial.arm.load.one_at_a_time else nullcontext()
    endings: list[Ending] = []

    async def occupy(seat: int, conversation: Conversation, due_s: float | None) -> None:
        session = Session(trial, conversation.id, seat, seats)
        late_s = 0.0 if due_s is None else max(0.0, trial.elapsed_s - due_s)
        last_request = await _converse(session, conversation, late_s, floor, after_turn)
        ending = Ending(session, conversation, last_request)
        if trial.arm.ask_facts:
            endings.append(ending)
        elif conversation.facts:
            await ending.score()
        free_seats.put_nowait(seat)

    try:
        async with asyncio.TaskGroup() as group:
            side = group.create_task(side_traffic(trial, group))
            for conversation, due_s in arrivals(trial, conversations):
                if due_s is not None:
                    await asyncio.sleep(due_s - trial.elapsed_s)
                group.create_task(occupy(await free_seats.get(), conversation, due_s))
            for _ in range(seats):
                await free_seats.get()
            side.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return endings


async def _converse(
    session: Session, conversation: Conversation, late_s: float, floor: Floor, after_turn: Callable[[], Awaitable[None]]
) -> Request:
    """Gives the last request."""
    trial, load = session.trial, session.trial.arm.load
    history: list[Message] = []
    script = iter(conversation.turns)
    turn = next(script, None)
    while turn:
        if session.turn:
            late_s = await session.pause(load.pause(turn.pause_s))
        async with floor:
            request = await _play_turn(session, conversation, turn, history, late_s)
            await after_turn()
            if load.one_at_a_time:
                await asyncio.sleep(0)  # the others queue up, even if the backend never waits
        live = conversation.live
        turn = await live.respond(history, session.host.archive) if live else next(script, None)
        session.turn += bool(turn)
    if conversation.live:
        messages = [*conversation.system, *history]
        trial.write(Trajectory(**trial.place, id=trial.arm.name, tools=list(conversation.tools), trajectory=messages))
    return request


async def _play_turn(
    session: Session, conversation: Conversation, turn: Turn, history: list[Message], late_s: float
) -> Request:
    def sized(request: Request, reply: Message | None, recorded_tokens: int | None = None) -> Request:
        if not session.trial.arm.load.overlapping:
            return request.generating(1)
        tokens = recorded_tokens or (message_tokens(reply) - MESSAGE_FRAME_TOKENS if reply else 1)
        return request.generating(max(1, min(tokens, session.host.reply_tokens)))

    async def prepare() -> Request:
        if turn.recorded and session.strategy.takes_recorded:
            return await session.prepare(turn.recorded.request)
        whole = Request([*(conversation.system if turn.system is None else turn.system), *history], conversation.tools)
        if turn.recorded:
            whole = replace(whole, tools=turn.recorded.request.tools, options=turn.recorded.request.options)
        return await session.prepare(whole)

    history += turn.inputs
    request = await prepare()
    if conversation.live:
        free = replace(request, max_tokens=session.host.reply_tokens, fixed_length=False)
        reply = await session.send(free, None)
        history += [] if reply.error else [reply.message]
        return request
    for attempt in range(MOST_LOOKUPS):
        if not turn.need or turn.need.detail in prompt_text(request):
            break
        # The model would spend a request on fetching what it lacks.
        call, result = _lookup(turn.need, request, session, f"r{session.turn:07}{attempt}")
        await session.send(sized(request, call), call, "recovery")
        history += [call, result]
        request = await prepare()
    request = sized(request, turn.reply, turn.recorded.reply.output_tokens if turn.recorded else None)
    await session.send(request, turn.reply or {"role": "assistant", "content": ""}, late_s=late_s)
    history += [turn.reply] if turn.reply else []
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
