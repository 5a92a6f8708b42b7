"""A file agent that works on one task: a tool call and its result in each turn."""

import json
from typing import Literal

from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.messages import (
    Json,
    assistant,
    system_message,
    tool_call,
    tool_result,
    user,
)
from prefixbench.core.writer import Writer, endless, take
from prefixbench.workloads.details import sampled_facts
from prefixbench.workloads.file_agent import SYSTEM_PROMPT, TOOLS
from prefixbench.workloads.generated import Count, Generated, Tokens

Step = tuple[str, str, Json, Json]  # thought, tool, arguments, result
RESULT_FRAME_TOKENS = 25  # the keys around a result's content


class React(Generated):
    kind: Literal["react"] = "react"
    turns: Count = 6
    result_tokens: Tokens = 120
    """Mean size of a tool result."""

    def system_prompt(self) -> str:
        return SYSTEM_PROMPT

    def scripts(self, name: str, project: str, system: str, writer: Writer) -> list[Conversation]:
        subject = writer.function()
        problem = f"{subject} returns {writer.state()} {writer.noun()} rows"
        inputs = user(f"{project} service: {problem}. Find the cause, and tell me which callers it affects.")
        paths: list[str] = []
        turns, pause_s = [], 0.0
        for number in range(self.turns - 1):
            tokens = round(self.result_tokens * writer.uniform(0.5, 1.5)) - RESULT_FRAME_TOKENS
            step = writer.choice((_read, _read, _read, _grep, _grep, _find)) if paths else _find
            thought, tool, arguments, result = step(writer, paths, subject if number < 3 else writer.function(), tokens)
            call_id = writer.hex(9)  # Mistral's templates accept no other length
            turns.append(Turn((inputs,), tool_call(call_id, tool, arguments, thought), pause_s))
            inputs = tool_result(call_id, json.dumps({**result, "success": True}))
            pause_s = round(writer.uniform(0.05, 1), 3)
        answer = f"The cause is in {writer.choice(paths or [writer.path()])}. {writer.prose(40)}"
        turns.append(Turn((inputs,), assistant(answer), pause_s))
        prompt = (system_message(system),)
        return [Conversation(name, prompt, TOOLS, tuple(turns), sampled_facts(turns, writer))]


def _find(writer: Writer, paths: list[str], _: str, tokens: int) -> Step:
    suffix = writer.choice((".py", ".log")) if paths else ".py"
    directory = writer.path().rsplit("/", 1)[0] if paths else "."
    found = endless(lambda: f"{directory}/{writer.function()}{suffix}" if paths else writer.path())
    matches = sorted(set(take(found, tokens)))
    paths += matches
    result = {"matches": matches, "count": len(matches), "truncated": False}
    return (f"I need the list of {suffix} files.", "find", {"pattern": f"*{suffix}", "directory": directory}, result)


def _read(writer: Writer, paths: list[str], subject: str, tokens: int) -> Step:
    path = paths.pop(writer.randrange(len(paths)))
    # Inside JSON, a line break and its indentation take about two more tokens.
    lines = take((line + "\\n" for line in (writer.log() if path.endswith(".log") else writer.code())), tokens)
    content = "\n".join(line.removesuffix("\\n") for line in lines)
    result = {"path": path, "content": content, "total_lines": len(lines), "truncated": False}
    return f"This file may show how {subject} is used.", "read_file", {"file_path": path}, result


def _grep(writer: Writer, paths: list[str], subject: str, tokens: int) -> Step:
    def hit() -> str:
        return json.dumps(
            {"file": writer.path(), "line_num": writer.randint(1, 400), "line": writer.call_site(subject)}
        )

    matches = [json.loads(line) for line in take(endless(hit), tokens)]
    paths += [match["file"] for match in matches]
    result = {"matches": matches, "match_count": len(matches), "truncated": False}
    return f"Next, the callers of {subject}.", "grep", {"pattern": subject, "directory": "."}, result
