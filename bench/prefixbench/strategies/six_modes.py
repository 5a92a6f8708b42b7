"""The six modes of the KV cache demo. Each is a few lines, so they share a file."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import PositiveInt

from prefixbench.core.messages import Message, split_system, transcript, user, with_text
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Strategy


@dataclass
class Mode(Strategy):
    layout: Literal["task_first", "demo"] = "task_first"  # the demo's five faulty modes put the task last

    async def prepare(self, request: Request, host: Host) -> Request:
        system, history = split_system(request.messages)
        task = [history.pop(0)] if history and history[0]["role"] == "user" else []
        head, history = self.head(system, host), self.history(history)
        ordered = [*head, *history, *task] if self.layout == "demo" else [*head, *task, *history]
        return replace(request, messages=ordered)

    def head(self, system: list[Message], host: Host) -> list[Message]:
        return system

    def history(self, history: list[Message]) -> list[Message]:
        return history


class Correct(Mode):
    """Appends only. On a log, it stands for the agent as it would be without its edits to the history."""

    mends_agent = True
    is_control = True

    async def prepare(self, request: Request, host: Host) -> Request:
        return request


class DynamicSystem(Mode):
    """The system prompt ends with the time."""

    def head(self, system: list[Message], host: Host) -> list[Message]:
        *others, last = system or [{"role": "system", "content": ""}]
        return [*others, with_text(last, after=f"\n\nCurrent time: {host.now():%Y-%m-%d %H:%M:%S.%f}")]


class ShuffledTools(Mode):
    """The tools come in a random order, which is sometimes the previous one."""

    needs_rendered_tools = True

    async def prepare(self, request: Request, host: Host) -> Request:
        tools = host.rng.sample(request.tools, len(request.tools))
        return await super().prepare(replace(request, tools=tools), host)


@dataclass
class DynamicProfile(Mode):
    """A message after the system prompt counts the user's credits down."""

    credits: int = field(default=100, init=False)

    def head(self, system: list[Message], host: Host) -> list[Message]:
        self.credits -= 1
        return [*system, user(f"Account status: {self.credits} credits left.")]


@dataclass
class SlidingWindow(Mode):
    """Only the task and the newest messages are sent."""

    messages: PositiveInt = 6

    def history(self, history: list[Message]) -> list[Message]:
        return window(history, max(0, len(history) - self.messages))


class TextFormat(Mode):
    """The history is one user message of plain text."""

    def history(self, history: list[Message]) -> list[Message]:
        return [user("\n".join(["What has happened so far:", *map(transcript, history)]))] if history else []


def window(history: list[Message], start: int) -> list[Message]:
    """The messages from `start` on, with the call of each tool result and the newest user message."""
    while 0 < start < len(history) and history[start]["role"] == "tool":
        start -= 1
    newest = next((i for i in reversed(range(len(history))) if history[i]["role"] == "user"), start)
    return [history[newest], *history[start:]] if newest < start else history[start:]
