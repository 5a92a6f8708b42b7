"""Which task each turn belongs to and how far it is: by a rule, or by asking the model."""

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ValidationError

from prefixbench.core.messages import (
    Message,
    system_message,
    text_of,
    transcript,
    user,
)
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host
from prefixbench.strategies.events import EventPath, Fault, TaskCheck
from prefixbench.strategies.reducers import head_and_tail

State = Literal["active", "blocked", "completed", "evictable"]
Turns = list[list[Message]]
REPLY_TOKENS = 512
INSTRUCTION = """You keep the task list of an agent's conversation. The input has the known tasks, the turns \
since your last look, and the user's newest message. Reply with one JSON object:
{"updates": [{"task": "an id, old or new", "objective": "a few words", "state": "...", "turns": [numbers], \
"evidence": ["what shows that it is done"], "open_questions": []}]}
A state is active, blocked, completed or evictable. Completed needs evidence. Mark a task evictable only if it was \
already completed, has no open question, and later work will not need its details."""


@dataclass
class Task:
    objective: str
    state: State = "active"
    turns: set[int] = field(default_factory=set)
    evidence: list[str] = field(default_factory=list)
    open_questions: list[str] = field(default_factory=list)


class Update(BaseModel, coerce_numbers_to_str=True):
    task: str
    state: State
    objective: str = ""
    turns: set[int] = set()
    evidence: list[str] = []
    open_questions: list[str] = []


def update_by_rule(tasks: dict[str, Task], turns: Turns, start: int) -> None:
    """A task is completed by an answer that calls no tool and asks nothing. Until then, later turns continue it."""
    for number in range(start, len(turns) - 1):
        task = next(reversed(tasks.values()), None)
        if task is None or task.state != "active":
            task = tasks[f"task-{number}"] = Task(" ".join(text_of(turns[number][0])[:200].split()))
        task.turns.add(number)
        last = turns[number][-1]
        answer = text_of(last).strip()
        if last["role"] == "assistant" and not last.get("tool_calls") and answer and not answer.endswith("?"):
            task.state, task.evidence = "completed", [answer[:200]]


async def estimate(tasks: dict[str, Task], turns: Turns, start: int, host: Host) -> TaskCheck:
    """Updates the tasks from the model's reply. Gives the path taken, and what was wrong with the reply."""
    live = {name: task for name, task in tasks.items() if task.state != "evictable"}
    unfinished = {number for task in live.values() if task.state != "completed" for number in task.turns}
    shown = sorted(unfinished | set(range(start, len(turns) - 1)))
    share_chars = host.context_tokens // max(1, len(shown))
    view = {
        "tasks": {name: {**vars(task), "turns": sorted(task.turns)} for name, task in live.items()},
        "turns": {
            number: head_and_tail(_digest(turns[number]), share_chars // 2, share_chars // 2) for number in shown
        },
        "newest_user_message": text_of(turns[-1][0])[:400],
    }
    messages = [system_message(INSTRUCTION), user(json.dumps(view, ensure_ascii=False))]
    reply = await host.ask(Request(messages, (), REPLY_TOKENS, fixed_length=False, json_reply=True), "estimator")
    if reply.error:
        return TaskCheck(EventPath.FAILED, Fault.PROVIDER_ERROR)
    if reply.scripted:
        return TaskCheck(EventPath.SCRIPTED)
    try:
        updates = list(json.loads(text_of(reply.message))["updates"])
    except (ValueError, KeyError, TypeError):
        return TaskCheck(EventPath.FAILED, Fault.INVALID_JSON)
    rejected = sum(not _apply(update, tasks, len(turns)) for update in updates)
    return TaskCheck(EventPath.MODEL, f"{rejected} of {len(updates)} updates rejected" if rejected else None)


def _digest(turn: list[Message]) -> str:
    return "\n".join(head_and_tail(transcript(message), 160, 80) for message in turn)


def _apply(raw: object, tasks: dict[str, Task], turn_count: int) -> bool:
    try:
        update = Update.model_validate(raw)
    except ValidationError:
        return False
    task = tasks.get(update.task) or Task(update.objective or update.task)
    evidence = [*task.evidence, *update.evidence]
    if not update.turns <= set(range(turn_count)) or (update.state in ("completed", "evictable") and not evidence):
        return False
    if update.state == "evictable" and (update.open_questions or task.state not in ("completed", "evictable")):
        return False
    task.state, task.evidence, task.open_questions = update.state, evidence, update.open_questions
    task.turns |= update.turns
    tasks[update.task] = task
    return True
