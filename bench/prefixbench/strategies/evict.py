"""TokenPilot's eviction: finished tasks leave the prompt, in batches."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import PositiveInt

from prefixbench.core.messages import Message, functions_of, path_of, split_system, text_of, transcript
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Strategy
from prefixbench.strategies.events import EventKind, EventPath, TaskCheck
from prefixbench.strategies.lifecycle import Task, Turns, estimate, update_by_rule

LEAST_EVICTED_CHARS = 256
RECENT_TURNS = 3
_TAG = re.compile(r"\[([a-z][\w -]{0,30})\]", re.IGNORECASE)
Signal = Literal["residual_utility", "none", "recent_turns", "files", "tools", "category"]


@dataclass
class Evict(Strategy):
    """Every few user turns, tasks that are finished and no longer useful become a one-line stub."""

    batch_turns: PositiveInt = 3
    estimator: Literal["rule", "model"] = "rule"
    signal: Signal = "residual_utility"  # what keeps a completed task in the prompt
    tasks: dict[str, Task] = field(default_factory=dict, init=False)
    _checked: Turns = field(default_factory=list, init=False)
    _evicted: dict[int, list[Message]] = field(default_factory=dict, init=False)  # turn → what stands in its place

    async def prepare(self, request: Request, host: Host) -> Request:
        system, history = split_system(request.messages)
        turns = user_turns(history)
        if turns[:-1][: len(self._checked)] != self._checked:  # another strategy has rewritten the history
            self.tasks, self._checked, self._evicted = {}, [], {}
        if len(turns) - 1 - len(self._checked) >= self.batch_turns:
            await self._check(turns, host)
        kept = (message for number, turn in enumerate(turns) for message in self._evicted.get(number, turn))
        return replace(request, messages=[*system, *kept])

    async def _check(self, turns: Turns, host: Host) -> None:
        check = TaskCheck(EventPath.RULE)
        if self.estimator == "model":
            check = await estimate(self.tasks, turns, len(self._checked), host)
        by_rule = check.path in (EventPath.RULE, EventPath.SCRIPTED)
        if by_rule:
            update_by_rule(self.tasks, turns, len(self._checked))
        self._checked = turns[:-1]
        finished = [task for task in self.tasks.values() if task.state in ("completed", "evictable")]
        for task in finished:
            if self.signal != "residual_utility":
                task.state = "completed" if self._still_useful(task, turns) else "evictable"
            elif by_rule and task is not finished[-1]:  # the newest completed task stays
                task.state = "evictable"
        freed = sum(self._evict(task, turns, host) for task in finished if task.state == "evictable")
        host.note(EventKind.EVICTION, check.path, check.reason, freed)

    def _still_useful(self, task: Task, turns: Turns) -> bool:
        recent = range(max(0, len(turns) - RECENT_TURNS), len(turns))
        if self.signal == "none":
            return False
        own_marks = {mark for number in task.turns for mark in _marks(number, turns[number], self.signal)}
        return any(own_marks & _marks(number, turns[number], self.signal) for number in recent)

    def _evict(self, task: Task, turns: Turns, host: Host) -> int:
        """Gives the tokens freed. A turn that another task shares stays, as does the one in progress."""
        shared = {number for other in self.tasks.values() if other is not task for number in other.turns}
        numbers = sorted(task.turns - shared - set(self._evicted) - {len(turns) - 1})
        messages = [message for number in numbers for message in turns[number]]
        text = "\n".join(map(transcript, messages))
        if len(text) < LEAST_EVICTED_CHARS:
            return 0
        host.archive.put(text)
        self._evicted |= {number: [] for number in numbers}
        if self.signal != "none":
            stub = f"[The task “{task.objective[:60]}” is finished, and its messages were removed.]"
            self._evicted[numbers[0]] = [{"role": "assistant", "content": stub}]
        return sum(map(host.count, messages))


def user_turns(history: list[Message]) -> Turns:
    """Here a turn begins at a user message, not at each model call."""
    turns: Turns = []
    for message in history:
        if not turns or (message["role"] == "user" and turns[-1][-1]["role"] != "user"):
            turns.append([])
        turns[-1].append(message)
    return turns


def _marks(number: int, turn: list[Message], signal: Signal) -> set[object]:
    """What a turn can have in common with the recent ones."""
    functions = [function for message in turn for function in functions_of(message)]
    if signal == "files":
        return {path_of(function) for function in functions if path_of(function)}
    if signal == "tools":
        return {function["name"] for function in functions}
    if signal == "category":
        tag = _TAG.search(text_of(turn[0])[:200])
        return {tag[1]} if tag else {function["name"] for function in functions[:1]}
    return {number}
