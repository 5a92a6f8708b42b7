"""A conversation as a fixed script of turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from prefixbench.core.messages import Json, Message
from prefixbench.core.requests import Call


@dataclass(frozen=True, slots=True)
class Fact:
    """Something that a conversation was told. It is kept if `answer` is still in the prompt."""

    answer: str
    question: str | None = None
    kind: str = "fact"
    outdated: str | None = None  # an earlier value, which makes an answer wrong


@dataclass(frozen=True, slots=True)
class Need:
    """An earlier detail that a turn needs, and the tool call that gave it."""

    detail: str
    tool: str
    arguments: Json
    output: str


@dataclass(frozen=True, slots=True)
class Turn:
    """One model call: the messages that arrived since the last reply, and the scripted reply."""

    inputs: tuple[Message, ...]
    reply: Message | None  # None where the history goes on without it, or the model is live
    pause_s: float = 0.0  # how long the tool or the user took before this turn
    system: tuple[Message, ...] | None = None  # from a host that rewrites its system prompt
    need: Need | None = None
    recorded: Call | None = None
    matched_tokens: int | None = None  # see ScriptedReply
    # The logged agent's other calls, as for a title or a subagent. Every arm sends them unchanged.
    calls_before: tuple[Call, ...] = ()
    calls_after: tuple[Call, ...] = ()


class Responder(Protocol):
    async def respond(self, history: Sequence[Message], archive: Mapping[str, str]) -> Turn | None:
        """The turn that follows a live model's reply. None ends the conversation."""


@dataclass(frozen=True, slots=True)
class AgentTask:
    """Work for the user's own agent, which then holds the conversation by itself."""

    prompt: str
    command: str  # these three are shell commands
    check: str
    setup: str | None
    folder: str | None
    time_limit_s: float


@dataclass(frozen=True, slots=True)
class Conversation:
    id: str
    system: tuple[Message, ...]
    tools: tuple[Json, ...]
    turns: tuple[Turn, ...]
    facts: tuple[Fact, ...] = ()
    start_s: float | None = None  # when it began, in its log
    live: Responder | None = None  # with one, the model's own replies go into the history
    task: AgentTask | None = None  # with one, there are no scripted turns
