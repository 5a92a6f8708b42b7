"""Several tasks with noisy tool output, from a host that may put volatile values in its system prompt."""

import math
import uuid
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import Field

from prefixbench.core.conversations import Conversation, Fact, Need, Turn
from prefixbench.core.messages import (
    Json,
    Message,
    assistant,
    system_message,
    tool_call,
    tool_result,
    user,
)
from prefixbench.core.writer import Writer
from prefixbench.workloads.generated import Count, Generated, Tokens
from prefixbench.workloads.tool_output import CATEGORIES, TOOLS

ROLE = "You are an engineering assistant on the user's own machine."
RULES = (
    "The user gives you one task after another. Use the tools to find out what is true, one call at a time, "
    "and end each task with a short answer that names its sources. Change nothing unless you are asked to."
)
REREAD_RATE = 0.5  # how often the code category opens a file that an earlier task opened


class Tasks(Generated):
    kind: Literal["tasks"] = "tasks"
    tasks: Count = 6
    """Tasks in each conversation."""
    calls: Count = 2
    """Tool calls in each task."""
    result_tokens: Tokens = 350
    """Mean size of a tool result."""
    noise: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The share of a result that does not bear on the task."""
    need_rate: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The share of tasks whose answer needs a detail from an earlier result."""
    stream: Literal["continuous", "isolated"] = "continuous"
    """Whether tasks share one history, or each starts a conversation."""
    order: Literal["grouped", "mixed"] = "mixed"
    """Whether tasks of one category are adjacent."""
    host: Literal["clean", "per_conversation", "per_request"] = "clean"
    """How often the clock and ids in the system prompt change."""

    def system_prompt(self) -> str:
        return f"{ROLE}\n{RULES}"

    def scripts(self, name: str, project: str, system: str, writer: Writer) -> list[Conversation]:
        kinds = writer.sample(list(CATEGORIES), min(len(CATEGORIES), math.ceil(self.tasks / 2)))
        categories = [kinds[number % len(kinds)] for number in range(self.tasks)]
        if self.order == "grouped":
            categories.sort(key=kinds.index)
        groups = [categories] if self.stream == "continuous" else [[category] for category in categories]
        names = [name] if len(groups) == 1 else [f"{name}-t{number}" for number in range(len(groups))]
        return [
            self._conversation(own_name, project, system, group, f"{self.seed} {own_name}")
            for own_name, group in zip(names, groups, strict=True)
        ]

    def _conversation(self, name: str, project: str, system: str, categories: list[str], seed: str) -> Conversation:
        # Each choice has its own stream, so that sweeping one setting leaves the others' draws alone.
        writer, wants = Writer(seed), Writer(f"{seed} needs")
        turns: list[Turn] = []
        facts: list[Fact] = []
        sources: list[Need] = []
        opened: list[tuple[Json, str]] = []
        for number, kind in enumerate(categories):
            category = CATEGORIES[kind]
            inputs = user(f"{project} [{kind}] {category.request.format(subject=writer.function())}")
            pause_s = writer.uniform(2, 20)
            for step in range(self.calls):
                tool, arguments = category.call(writer, writer.path())
                label, code = f"{writer.noun()} {writer.noun()} reference", f"ref-{writer.hex(6)}"
                tokens = round(self.result_tokens * writer.uniform(0.6, 1.4))
                if kind == "code" and opened and step == 0 and writer.random() < REREAD_RATE:
                    arguments, output = writer.choice(opened)
                else:
                    output = category.output(Writer(f"{seed} {number} {step}"), tokens, self.noise, f"{label} {code}")
                    facts.append(Fact(code, f"What is the {label}?"))
                    sources.append(Need(code, tool, arguments, output))
                    opened += [(arguments, output)] if kind == "code" else []
                call_id = writer.hex(9)
                turns.append(Turn((inputs,), tool_call(call_id, tool, arguments), round(pause_s, 3)))
                inputs, pause_s = tool_result(call_id, output), writer.uniform(0.1, 3)
            # The first task can only look back at its own results.
            needed, need = wants.random() < self.need_rate, wants.choice(sources[: -self.calls] or sources)
            answer = assistant(writer.prose(30))
            turns.append(Turn((inputs,), answer, round(pause_s, 3), need=need if needed else None))
        prompts = self._system_prompts(system, project, len(turns), Writer(f"{seed} host"))
        if self.host == "per_request":
            turns = [replace(turn, system=prompt) for turn, prompt in zip(turns, prompts, strict=True)]
        return Conversation(name, prompts[0], TOOLS, tuple(turns), tuple(facts))

    def _system_prompts(self, system: str, project: str, count: int, writer: Writer) -> list[tuple[Message]]:
        if self.host == "clean":
            return [(system_message(system),)]
        session = f"Session id: {uuid.UUID(writer.hex(32))}\nWorking directory: /srv/work/{project}-{writer.hex(4)}"
        now, prompts = datetime(2026, 1, 1) + timedelta(days=writer.uniform(0, 365)), []
        for _ in range(count):
            now += timedelta(seconds=writer.uniform(2, 30))
            content = system.replace(ROLE, f"{ROLE}\n{session}\nCurrent time: {now:%Y-%m-%d %H:%M:%S}", 1)
            prompts.append((system_message(content),))
        return prompts
