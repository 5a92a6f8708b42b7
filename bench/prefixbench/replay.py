"""The core loop, from top to bottom: for each server, arm, conversation and turn."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from prefixbench import hardware
from prefixbench.chat import Conversation, Message, Request, ScriptedReply, Turn, request_tokens
from prefixbench.console import say
from prefixbench.errors import RunError, UserError
from prefixbench.experiment import Arm
from prefixbench.group import Group, Sink
from prefixbench.guard import without_paths
from prefixbench.plan import Plan, hurried
from prefixbench.progress import Bar
from prefixbench.records import Pass, Trajectory
from prefixbench.retention import Ending, prompt_text
from prefixbench.schedule import Batch, batches
from prefixbench.session import ServerLostError, Session
from prefixbench.testbed import Opener, Testbed
from prefixbench.traffic import arrivals, side_traffic
from prefixbench.trial import Trial
from prefixbench.turns import MOST_LOOKUPS, agent_request, lookup, output_tokens, script_of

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
                sink.add(Pass(arm=arm.name, repeat=repeat, status="skipped", warnings=[warning]))
                continue
            plan = await rehearse(arm, repeat, scripts[arm.workload, repeat], testbed.context)
            await testbed.require_possible(arm, plan)
            runnable.append((arm, repeat))
            work_tokens[arm.name] = plan.work_tokens / plan.turns
        description = testbed.describe()
        sink.describe_server(group.name, description | {"notes": [*description["notes"], *dict.fromkeys(notes)]})
        schedule = batches(runnable, scripts, group.progress)
        sitting = secrets.token_hex(4)
        with Bar(schedule, work_tokens, shows_bar) as bar:
            for batch in schedule:
                trials = [testbed.begin(arm, batch.repeat, sink.add) for arm in batch.arms]
                for trial in trials:
                    trial.resume(group.progress.get((trial.arm.name, batch.repeat)))
                    trial.result.hardware, trial.result.rounds = hardware.summary(), len(batch.rounds)
                    trial.result.sitting = f"{sitting}-{batch.first_round}"
                await run_arms(batch, trials, testbed, bar)


async def run_arms(batch: Batch, trials: list[Trial], testbed: Testbed, bar: Bar) -> None:
    """In each round, each arm of the batch plays that round's conversations."""
    for round_number in range(batch.first_round, len(batch.rounds)):
        bar.begin_round(batch, round_number)
        for index in batch.order(round_number):
            trial = trials[index]
            trial.round, trial.on_turn = round_number, bar.count_turn
            bar.begin_arm(trial.arm.name)
            if trial.result.status == "ok":
                await run_round(trial, batch.rounds[round_number], testbed)
        for trial in trials:
            trial.save_checkpoint()
    for trial in trials:
        await testbed.finish(trial)
        trial.write(trial.result)
        if trial.result.error:
            say(f"{trial.arm.name} failed: {trial.result.error}")


async def run_round(trial: Trial, conversations: Sequence[Conversation], testbed: Testbed) -> None:
    """Plays some conversations of one arm, on a cache that holds nothing of any other arm."""
    try:
        async with testbed.cold_start(trial):
            await trial.resend_openings()
            async with testbed.measuring(trial):
                endings = await play_conversations(trial, conversations)
            for ending in endings:
                await ending.score()
    except (RunError, ServerLostError) as error:
        trial.result.fail(without_paths(str(error)))


async def play_conversations(trial: Trial, conversations: Sequence[Conversation]) -> list[Ending]:
    """Starts each conversation when the load says so. Gives those whose facts the model is still to be asked for."""
    load = trial.arm.load
    seats = load.seats(len(conversations))
    free_seats: asyncio.LifoQueue[int] = asyncio.LifoQueue()
    for seat in reversed(range(seats)):
        free_seats.put_nowait(seat)
    turn_lock: TurnLock = asyncio.Lock() if load.one_at_a_time else nullcontext()
    endings: list[Ending] = []

    async def occupy(seat: int, conversation: Conversation, due_s: float | None) -> None:
        late_s = 0.0 if due_s is None else max(0.0, trial.elapsed_s - due_s)
        ending = await play_conversation(Session(trial, conversation.id, seat), conversation, late_s, turn_lock)
        if trial.arm.ask_facts:
            endings.append(ending)
        else:
            await ending.score()
        free_seats.put_nowait(seat)

    try:
        async with asyncio.TaskGroup() as tasks:
            side = tasks.create_task(side_traffic(trial, tasks))
            for conversation, due_s in arrivals(trial, conversations):
                if due_s is not None:
                    await asyncio.sleep(due_s - trial.elapsed_s)
                tasks.create_task(occupy(await free_seats.get(), conversation, due_s))
            for _ in range(seats):
                await free_seats.get()
            side.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return endings


async def play_conversation(session: Session, conversation: Conversation, late_s: float, turn_lock: TurnLock) -> Ending:
    """Plays each turn, with the pause before it."""
    trial, load = session.trial, session.trial.arm.load
    history: list[Message] = []
    turns = iter(conversation.turns)
    turn: Turn | None = next(turns)
    while turn:
        if session.turn:
            late_s = await session.pause(load.pause(turn.pause_s))
        async with turn_lock:
            request = await play_turn(session, conversation, turn, history, late_s)
            await trial.after_turn()
            if load.one_at_a_time:
                await asyncio.sleep(0)  # the others queue up, even if the backend never waits
        if conversation.live:
            turn = await conversation.live.respond(history, session.host.archive)
        else:
            turn = next(turns, None)
        if turn:
            session.turn += 1
    if conversation.live:
        messages = [*conversation.system, *history]
        trial.write(Trajectory(**trial.place, id=trial.arm.name, tools=list(conversation.tools), trajectory=messages))
    return Ending(session, conversation, request)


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
    await session.send(request, script, late_s=late_s)
    if turn.reply:
        history.append(turn.reply)
    return request


async def rehearse(
    arm: Arm,
    repeat: int,
    conversations: Sequence[Conversation],
    context: int,
    count: Callable[[Request], int] = request_tokens,
) -> Plan:
    """Finds what an arm will send, by playing it against no server."""
    plan = Plan(context, count)
    trial = Trial(hurried(arm, context), repeat, plan.watch)
    trial.backend, trial.skips_idle_time = plan, True
    await play_conversations(trial, conversations)
    return plan
