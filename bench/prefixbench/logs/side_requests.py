"""Tells an agent's conversation from the title, memory and subagent calls around it."""

import re
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Message, split_system, text_of
from prefixbench.core.requests import Call
from prefixbench.core.similarity import same_role

# With the agent's own prompt and tools, only the instruction tells an errand from a user who rewrote a question.
_ERRAND = re.compile(r"\b(title|tags|suggest\w*|follow-ups?|memory|memories)\b", re.IGNORECASE)


@dataclass(eq=False)
class Thread:
    """Requests that continue one another."""

    calls: list[Call]
    numbers: list[int]  # the calls' places in the order of sending
    marks: set[int] = field(default_factory=set)  # of the last request's messages, and of its reply
    is_side: bool = False

    @cached_property
    def has_replies(self) -> bool:
        """Tells whether the finished thread is a dialogue, and not one question at a time."""
        return any(message["role"] == "assistant" for call in self.calls for message in call.request.messages)


def is_errand(call: Call, previous: Call) -> bool:
    """Tells whether a request that the conversation did not go on from only borrowed its history."""
    request, last = call.request, call.request.messages[-1]
    if not same_role(request, previous.request) or (previous.request.tools and not request.tools):
        return True
    return last["role"] == "user" and bool(_ERRAND.search(text_of(last)))


def _opening(thread: Thread) -> list[Message]:
    return split_system(thread.calls[0].request.messages)[1][:1]


def _goes_on(line: list[Thread], thread: Thread) -> bool:
    """Tells whether a thread of the same session carries these on, as after a compaction or a rewind."""
    latest = max(line, key=lambda each: each.numbers[-1])
    last = latest.calls[-1]
    follows = latest.numbers[-1] < thread.numbers[0]
    if same_role(last.request, thread.calls[0].request):
        return follows or _opening(latest) == _opening(thread)
    waits_for_a_tool = bool(last.reply.message.get("tool_calls"))
    return follows and latest.has_replies and thread.has_replies and not waits_for_a_tool


def mark_sides_of_session(threads: Sequence[Thread], most_lines: int = 64) -> None:
    """Marks all threads of one session but those of its main line, which is the dialogue that spans most of it."""
    lines: list[list[Thread]] = []
    for thread in threads:
        if thread.is_side:
            continue
        open_lines = lines[:most_lines] + lines[most_lines:][-most_lines:]
        line = next((line for line in open_lines if _goes_on(line[-most_lines:], thread)), None)
        if line:
            line.append(thread)
        else:
            lines.append([thread])

    def weight(line: list[Thread]) -> tuple[bool, int, int]:
        span = max(thread.numbers[-1] for thread in line) - line[0].numbers[0]
        return any(thread.has_replies for thread in line), span, request_tokens(line[0].calls[0].request)

    main = set(max(lines, key=weight))
    for thread in threads:
        thread.is_side = thread not in main


def mark_sides_of_log(threads: Sequence[Thread]) -> None:
    """Marks the threads that serve a neighbouring dialogue, in a log that names no sessions."""
    dialogues = [thread for thread in threads if thread.has_replies and len(thread.calls) > 1]
    owners = {number: thread for thread in dialogues for number in thread.numbers}
    numbers = sorted(owners)
    subagents: set[Thread] = set()
    for thread in threads:
        first = thread.calls[0]
        place = bisect(numbers, thread.numbers[0] - 1)
        if not thread.has_replies:
            neighbours = [owners[number] for number in numbers[max(0, place - 1) : place + 1]]
            roles = [same_role(first.request, each.calls[0].request) for each in neighbours]
            thread.is_side |= bool(roles) and not any(roles)
        elif first.branched_from and len(thread.calls) == 1:
            thread.is_side |= is_errand(first, Call("", first.branched_from, first.reply))
        else:
            earlier = (owners[number] for number in reversed(numbers[max(0, place - 256) : place]))
            host = next((each for each in earlier if each not in subagents), None)
            if host and _runs_as_a_tool(thread, host):
                thread.is_side = True
                subagents.add(thread)


def _runs_as_a_tool(thread: Thread, host: Thread) -> bool:
    """Tells whether the whole thread ran, under a prompt of its own, while the host waited for a tool's result."""
    resumed = bisect(host.numbers, thread.numbers[0])
    if resumed == len(host.calls) or host.numbers[resumed] < thread.numbers[-1]:
        return False
    request = host.calls[resumed].request
    return request.messages[-1]["role"] == "tool" and not same_role(request, thread.calls[0].request)
