"""The live ReAct agent: the model's own tool calls are run, and it decides when to stop."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from prefixbench.core.archive import RECOVERY, Archive
from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.errors import UserError
from prefixbench.core.messages import (
    FunctionCall,
    Message,
    system_message,
    tool_result,
    user,
)
from prefixbench.workloads.base import BaseWorkload, CountTokens, Note
from prefixbench.workloads.file_agent import SYSTEM_PROMPT, TOOLS
from prefixbench.workloads.file_tools import MOST_CHARS, FileTools


@dataclass(frozen=True)
class ToolRunner:
    root_dir: str
    iterations: int
    result_chars: int = MOST_CHARS

    async def respond(self, history: Sequence[Message], archive: Mapping[str, str]) -> Turn | None:
        calls = history[-1].get("tool_calls")
        if not calls or sum(message["role"] == "assistant" for message in history) >= self.iterations:
            return None
        results = []
        for number, call in enumerate(calls):
            call["id"] = call["id"] or f"c{len(history):05}{number:03}"
            text = await asyncio.to_thread(self._result, call["function"], archive)
            results.append(tool_result(call["id"], text))
        return Turn(tuple(results), None)

    def _result(self, function: FunctionCall, archive: Mapping[str, str]) -> str:
        try:
            arguments = dict(json.loads(function["arguments"] or "{}"))
        except (ValueError, TypeError, RecursionError):
            function["arguments"] = "{}"  # servers refuse a history with broken JSON in it
            return json.dumps({"error": "The arguments were not a JSON object.", "success": False})
        if function["name"] == RECOVERY:
            return Archive(archive).recover(arguments)
        return json.dumps(FileTools(Path(self.root_dir), self.result_chars).call(function["name"], arguments))


class Agent(BaseWorkload):
    kind: Literal["agent"] = "agent"
    task: str = Field(min_length=1, exclude=True)  # the user's text stays out of run.json
    """What the agent is asked."""
    root_dir: str = "."
    """The only folder that its tools can read."""
    iterations: PositiveInt = 30
    """The most model calls."""

    def build(self, note: Note = say) -> list[Conversation]:
        if not (root := Path(self.root_dir).expanduser().resolve()).is_dir():
            raise UserError(f"{self.root_dir} is not a folder: give the agent one to read.")
        note("The model chose its own steps, so arms may have done different work. Replay one to compare them.")
        system, first = (system_message(SYSTEM_PROMPT),), Turn((user(self.task),), None)
        return [Conversation("agent", system, TOOLS, (first,), live=ToolRunner(str(root), self.iterations))]

    async def fitted(
        self, conversations: list[Conversation], context: int, count: CountTokens, note: Note = say
    ) -> list[Conversation]:
        """In a small context, results are cut shorter."""
        runners = [(each, each.live) for each in conversations if isinstance(each.live, ToolRunner)]
        return [replace(each, live=replace(live, result_chars=min(MOST_CHARS, context // 2))) for each, live in runners]
