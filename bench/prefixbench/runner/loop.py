"""The core loop, from top to bottom: for each server, arm, conversation and turn."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from prefixbench.core import hardware
from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Message
from prefixbench.core.requests import Call, Request, ScriptedReply
from prefixbench.core.scrubbing import scrubbed
from prefixbench.results.lines import PassResult, Trajectory
from prefixbench.runner.agent_tasks import run_task
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.group import Group, Sink
from prefixbench.runner.progress import Bar
from prefixbench.runner.rehearsal import Rehearsal, hurried
from prefixbench.runner.retention import FinishedConversation, prompt_text
from prefixbench.runner.schedule import Batch, batches
from prefixbench.runner.session import ServerLostError, Session
from prefixbench.runner.testbed import Opener, Testbed
from prefixbench.runner.traffic import arrivals, side_traffic
from prefixbench.runner.turns import MOST_LOOKUPS, agent_request, lookup, output_tokens, script_of

TurnLock = AbstractAsyncContextManager[None]  # held for each turn, where conversations go one at a time


async def run_server(group: Group, opener: Opener, logs: Path, sink: Sink, shows_bar: bool = True) -> None:
    """Starts one server, checks that each arm can run on it, and runs them."""
    async with opener(group.config, logs / f"{group.name}.log") as testbed:
        notes: list[str] = []
        scripts = await group.fitted_scripts(testbed.context, testbed.count_tokens, notes.append)
        runnable, work_tokens = [], {}
        for arm, repeat in group.passes:
            if arm.load.pin_slots and not testbed.slots:
                raise UserError("load.pin_slots needs llama.cpp's slots, which this server lacks: remove it.")
            if arm.strategy.build().needs_second_slot and (testbed.slots or 0) < 2:
                warning = "Skipped, as it needs two llama.cpp slots."
                sink.add(PassResult(arm=arm.name, repeat=repeat, status="skipped", warnings=[warning]))
                continue
            rehearsal = await rehearse(arm, repeat, scripts[arm.workload, repeat], testbed.context)
            await testbed.require_possible(arm, rehearsal)
            runnable.append((arm, repeat))
            work_tokens[arm.name] = rehearsal.work_tokens / rehearsal.turns if rehearsal.turns else 1
        description = testbed.describe()
        sink.describe_server(group.name, {**description, "notes": [*description["notes"], *dict.fromkeys(notes)]})
        schedule = batches(runnable, scripts, group.progress)
        sitting = secrets.token_hex(4)
        with Bar(schedule, work_tokens, shows_bar) as bar:
            for batch in schedule:
                passes = [testbed.begin(arm, batch.repeat, sink.add) for arm in batch.arms]
                for arm_pass in passes:
                    arm_pass.resume(group.progress.get((arm_pass.arm.name, batch.repeat)))
                    arm_pass.result.hardware = hardware.summary()
                    arm_pass.result.rounds = len(batch.rounds)
                    arm_pass.result.sitting = f"{sitting}-{batch.first_round}"
                await run_arms(batch, passes, testbed, bar)


async def run_arms(batch: Batch, passes: list[Pass], testbed: Testbed, bar: Bar) -> None:
    """In each round, each arm of the batch plays that round's conversations."""
    for round_number in range(batch.first_round, len(batch.rounds)):
        bar.begin_round(batch, round_number)
        for index in batch.order(round_number):
            arm_pass = passes[index]
            arm_pass.round, arm_pass.on_turn = round_number, bar.count_turn
            bar.begin_arm(arm_pass.arm.name)
            if arm_pass.result.status == "ok":
                await run_round(arm_pass, batch.rounds[round_number], testbed)
        for arm_pass in passes:
            arm_pass.save_checkpoint()
    for arm_pass in passes:
        await testbed.finish(arm_pass)
        arm_pass.write(arm_pass.result)
        if arm_pass.result.error:
            say(f"{arm_pass.arm.name} failed: {arm_pass.result.error}")


async def run_round(arm_pass: Pass, conversations: Sequence[Conversation], testbed: Testbed) -> None:
    """Plays some conversations of one arm, on a cache that holds nothing of any other arm."""
    try:
        async with testbed.cold_start(arm_pass):
            await arm_pass.resend_openings()
            async with testbed.measuring(arm_pass):
                unscored = await play_conversations(arm_pass, conversations)
            for finished in unscored:
                await finished.score()
    except (RunError, ServerLostError) as error:
        arm_pass.result.fail(scrubbed(str(error)))


async def play_conversations(arm_pass: Pass, conversations: Sequence[Conversation]) -> list[FinishedConversation]:
    """Starts each conversation when the load says so. Gives those whose facts the model is still to be asked for."""
    if task := conversations[0].task:  # the user's own agent holds the conversation, and has its round to itself
        await run_task(arm_pass, conversations[0].id, task)
        return []
    load = arm_pass.arm.load
    slots = load.at_once(len(conversations))
    free_slots: asyncio.LifoQueue[int] = asyncio.LifoQueue()
    for slot in reversed(range(slots)):
        free_slots.put_nowait(slot)
    turn_lock: TurnLock = asyncio.Lock() if load.one_at_a_time else nullcontext()
    unscored: list[FinishedConversation] = []

    async def occupy(slot: int, conversation: Conversation, due_s: float | None) -> None:
        late_s = 0.0 if due_s is None else max(0.0, arm_pass.elapsed_s - due_s)
        finished = await play_conversation(Session(arm_pass, conversation.id, slot), conversation, late_s, turn_lock)
        if arm_pass.arm.ask_facts:
            unscored.append(finished)
        else:
            await finished.score()
        free_slots.put_nowait(slot)

    try:
        async with asyncio.TaskGroup() as tasks:
            side = tasks.create_task(side_traffic(arm_pass, tasks))
            for conversation, due_s in arrivals(arm_pass, conversations):
                if due_s is not None:
                    await asyncio.sleep(due_s - arm_pass.elapsed_s)
                tasks.create_task(occupy(await free_slots.get(), conversation, due_s))
            for _ in range(slots):
                await free_slots.get()
            side.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return unscored


async def play_conversation(
    session: Session, conversation: Conversation, late_s: float, turn_lock: TurnLock
) -> FinishedConversation:
    """Plays each turn, with the pause before it."""
    arm_pass, load = session.arm_pass, session.arm_pass.arm.load
    history: list[Message] = []
    turns = iter(conversation.turns)
    turn: Turn | None = next(turns)
    while turn:
        if session.turn:
            late_s = await session.pause(load.pause(turn.pause_s))
        async with turn_lock:
            await send_auxiliary(session, turn.calls_before)
            request = await play_turn(session, conversation, turn, history, late_s)
            await send_auxiliary(session, turn.calls_after)
            await arm_pass.after_turn()
            if load.one_at_a_time:
                await asyncio.sleep(0)  # the others queue up, even if the backend never waits
        if conversation.live:
            turn = await conversation.live.respond(history, session.host.archive)
        else:
            turn = next(turns, None)
        if turn:
            session.turn += 1
    if conversation.live:
        messages = [dict(message) for message in (*conversation.system, *history)]
        arm_pass.write(
            Trajectory(**arm_pass.place, id=arm_pass.arm.name, tools=list(conversation.tools), trajectory=messages)
        )
    return FinishedConversation(session, conversation, request)


async def play_turn(
    session: Session, conversation: Conversation, turn: Turn, history: list[Message], late_s: float
) -> Request:
    """Lets the strategy prepare the turn's request, sends it, and adds the reply to the history. Gives the request."""
    history += turn.inputs
    request = await session.prepare(agent_request(conversation, turn, history, session.driver.strategy))
    if conversation.live:
        unscripted = replace(request, max_tokens=session.host.reply_tokens, fixed_length=False)
        reply = await session.send(unscripted, None, is_live=True)
        if not reply.error:
            history.append(reply.message)
        return request
    for attempt in range(MOST_LOOKUPS):
        if not turn.need or turn.need.detail in prompt_text(request):
            break
        # The model would spend a request on fetching what it lacks.
        call, result = lookup(turn.need, request, session.host, f"r{session.turn:07}{attempt}")
        scripted_call = ScriptedReply(call)
        await session.send(request.generating(output_tokens(session, scripted_call)), scripted_call, "recovery")
        history += [call, result]
        request = await session.prepare(agent_request(conversation, turn, history, session.driver.strategy))
    script = script_of(turn)
    request = request.generating(output_tokens(session, script))
    await session.send(request, script, late_s=late_s, recorded=turn.recorded)
    if turn.reply:
        history.append(turn.reply)
    return request


async def send_auxiliary(session: Session, calls: Sequence[Call]) -> None:
    """Sends a logged agent's title, memory and subagent calls. No strategy sees them, and no turn waits for them."""
    for call in calls:
        script = script_of(Turn((), None, recorded=call))
        request = call.request.generating(output_tokens(session, script))
        await session.exchange(request, "auxiliary", script=script, recorded=call)


async def rehearse(
    arm: Arm,
    repeat: int,
    conversations: Sequence[Conversation],
    context: int,
    count: Callable[[Request], int] = request_tokens,
) -> Rehearsal:
    """Finds what an arm will send, by playing it against no server."""
    rehearsal = Rehearsal(context, count)
    if conversations[0].task:  # nobody knows yet what the user's agent will send
        return rehearsal
    arm_pass = Pass(hurried(arm, context), repeat, rehearsal.watch)
    arm_pass.backend, arm_pass.skips_idle_time = rehearsal, True
    await play_conversations(arm_pass, conversations)
    return rehearsal
