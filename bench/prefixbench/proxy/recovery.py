"""The calls that a proxy answers itself, and that the agent never sees."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from prefixbench.core.archive import RECOVERY, Archive
from prefixbench.core.messages import Message, ToolCall, assistant, text_of, tool_result
from prefixbench.core.requests import Request
from prefixbench.proxy.following import reply_mark
from prefixbench.proxy.steps import Recoveries
from prefixbench.wire.requests.parts import function_call


def added_tools(given: Request, sent: Request) -> set[str]:
    """Names the tools that the strategy offers and the agent does not."""
    offered = [tool["function"]["name"] for tool in given.tools]
    names = [tool["function"]["name"] for tool in sent.tools]
    if len(names) - len(set(names)) > len(offered) - len(set(offered)):
        raise ValueError("it adds a tool under a name that the agent uses")
    return set(names) - set(offered)


def answered(reply: Message, hidden_tools: Collection[str], archive: Archive) -> list[Message]:
    """Gives the reply with only its hidden calls, and their results. Without such calls, it gives nothing."""
    calls: list[ToolCall] = []
    results: list[Message] = []
    for call in reply.get("tool_calls") or ():
        name, text = call["function"]["name"], call["function"]["arguments"]
        if name not in hidden_tools:
            continue
        try:
            arguments = dict(json.loads(text))
        except (ValueError, TypeError):
            arguments, text = {}, "{}"  # a server refuses a history with broken arguments
        calls.append(function_call(call["id"], name, text))
        result = archive.recover(arguments) if name == RECOVERY else "Error: this tool cannot be run."
        results.append(tool_result(call["id"], result))
    return [{**reply, "tool_calls": calls}, *results] if calls else []


def shown_reply(replies: Sequence[Message], hidden_tools: Collection[str]) -> Message:
    """Gives the one reply that the client gets from several rounds."""
    shown = assistant("".join(map(text_of, replies)))
    calls = [call for call in replies[-1].get("tool_calls") or () if call["function"]["name"] not in hidden_tools]
    return {**shown, "tool_calls": calls} if calls else shown


def without_words(messages: Sequence[Message]) -> list[Message]:
    """Leaves out what the model said beside its hidden calls. The client got that, and will send it back."""
    return [{**assistant(), "tool_calls": each["tool_calls"]} if "tool_calls" in each else each for each in messages]


def with_recoveries(request: Request, recoveries: Recoveries) -> Request:
    """Puts earlier recoveries back before the replies that they led to, so that the model keeps what it fetched."""
    messages = list(request.messages)
    for place, mark in sorted(recoveries, reverse=True):
        if place < len(request.messages) and reply_mark(request.messages[place]) == mark:
            messages[place:place] = recoveries[place, mark]
    return replace(request, messages=messages)
