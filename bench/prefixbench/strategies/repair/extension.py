"""Builds the request that extends a held prompt and still says all that the client's request says."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from prefixbench.core.causes import Cause, Detail
from prefixbench.core.differences import attachments_of, options_difference, tools_difference
from prefixbench.core.messages import (
    Json,
    Message,
    functions_of,
    map_text,
    reasoning_of,
    text_of,
    with_text,
)
from prefixbench.core.requests import Reply, Request
from prefixbench.core.similarity import mostly_alike, only_values_differ, same_json_text
from prefixbench.strategies.repair.matching import match
from prefixbench.strategies.repair.text_changes import Changes, TakenAwayError, quoted, says_the_same

_SYSTEM_ROLES = ("system", "developer")
_CLIENT_ROLES = (*_SYSTEM_ROLES, "user")
_COMPARED_FIELDS = ("content", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "cache_control")


@dataclass(eq=False)
class Held:
    """A prompt that the server holds. A model that reads `sent` knows all that `given` says."""

    given: Request
    sent: Request
    reply: Reply | None = None


def extended(held: Held, request: Request, note_goes_last: bool = False) -> Request | None:
    """Gives the held prompt with the request's new messages and a note of its changes, if that is allowed."""
    options = options_difference(held.given, request)
    if options and options.detail is Detail.CACHE_NAMESPACE:
        return None
    found = match(held.given.messages, request.messages)
    if found is None or not _can_follow(held, found.newer, request):
        return None
    changes = Changes("\n".join(text_of(message) for message in found.newer if message["role"] in _CLIENT_ROLES))
    try:
        _compare_tools(held.given, request, changes)
        for old, new in found.pairs:
            _compare_messages(old, new, changes, was_newest=old is held.given.messages[-1])
    except TakenAwayError:
        return None
    for message in found.inserted:
        if message["role"] not in _CLIENT_ROLES or attachments_of(message) or _other_fields(message).keys() != {"role"}:
            return None
        changes.state("the earlier messages", f"A {message['role']} message was added:", [text_of(message)])

    newer = [_without_passages(message, changes.moved_passages) for message in found.newer]
    if newer and held.reply:
        newer[0] = _as_written(newer[0], held.reply.message)
    if changes.statements:
        # The start of a reply, which the model is to continue, cannot carry the note.
        carriers = [index for index, message in enumerate(newer) if message["role"] != "assistant"]
        if not carriers:
            return None
        newer[carriers[-1]] = _with_note(newer[carriers[-1]], "\n".join(changes.statements), note_goes_last)
    return replace(request, messages=[*held.sent.messages, *newer], tools=held.sent.tools)


def _with_note(message: Message, note: str, goes_last: bool) -> Message:
    """A user's own words stay last: a model that reads the note last answers the note, and not the question."""
    if message["role"] == "user" and not goes_last:
        return with_text(message, before=f"{note}\n[End of update.]\n\n")
    return with_text(message, after=f"\n\n{note}")


def _can_follow(held: Held, newer: list[Message], request: Request) -> bool:
    """Tells whether these messages make a valid end for the held prompt, and ask for the same kind of reply."""
    last = request.messages[-1]
    if not newer:
        return list(held.given.messages[-1:]) == [last]
    if newer[0]["role"] == "tool":  # its call must be the last thing that was sent, under the same id
        ending = list(held.sent.messages[-1:])
        return ending == list(held.given.messages[-1:]) and all(message in request.messages for message in ending)
    return newer[-1]["role"] != "assistant" or newer[-1] is last


def _compare_tools(previous: Request, request: Request, changes: Changes) -> None:
    """Only a description can change by a note: the server checks calls against the names and the schemas."""
    found = tools_difference(previous, request)
    if found is None or found.cause is Cause.TOOLS_REORDERED:
        return
    bare = tools_difference(_without_descriptions(previous), _without_descriptions(request))
    if bare and bare.cause is not Cause.TOOLS_REORDERED:
        raise TakenAwayError
    earlier = {tool["function"]["name"]: tool["function"].get("description") or "" for tool in previous.tools}
    for tool in request.tools:
        name, description = tool["function"]["name"], tool["function"].get("description") or ""
        changes.compare(f"the description of the tool {name}", earlier[name], description, is_description=True)


def _without_descriptions(request: Request) -> Request:
    return Request((), [{**tool, "function": {**tool["function"], "description": ""}} for tool in request.tools])


def _other_fields(message: Message) -> Json:
    return {key: value for key, value in message.items() if value and key not in _COMPARED_FIELDS}


def _compare_messages(old: Message, new: Message, changes: Changes, was_newest: bool) -> None:
    """States how a message has changed. Raises TakenAwayError if no note can stand for the change."""
    if old == new:
        return
    if _other_fields(old) != _other_fields(new) or attachments_of(old) != attachments_of(new):
        raise TakenAwayError
    if not says_the_same(reasoning_of(old), reasoning_of(new)) or not _same_calls(old, new):
        raise TakenAwayError
    before, after = text_of(old), text_of(new)
    if says_the_same(before, after):
        return
    if old["role"] in _SYSTEM_ROLES:
        has_common_line = any(line.strip() for line in set(before.split("\n")) & set(after.split("\n")))
        if not has_common_line and not mostly_alike(before, after):
            raise TakenAwayError
        changes.compare("the system prompt", before, after)
        return
    same_result = old["role"] == "tool" and old.get("tool_call_id") == new.get("tool_call_id")
    if old["role"] != "user" and not (same_result and only_values_differ(before, after)):
        raise TakenAwayError
    stated = len(changes.statements)
    place = f"the result of call {old.get('tool_call_id')}" if same_result else "an earlier message"
    if not same_result and not only_values_differ(before, after):
        place = f"the message that starts {quoted(before)}"
    changes.compare(place, before, after)
    if was_newest and len(changes.statements) > stated:
        raise TakenAwayError  # another question in its place is another branch of the conversation


def _same_calls(old: Message, new: Message) -> bool:
    """Tells whether the calls are equal but for their ids and the spelling of their arguments."""
    olds, news = functions_of(old), functions_of(new)
    return len(olds) == len(news) and all(
        one["name"] == other["name"] and same_json_text(one["arguments"], other["arguments"])
        for one, other in zip(olds, news, strict=True)
    )


def _as_written(returned: Message, written: Message) -> Message:
    """Gives a reply back the order of keys and the blank space that the model wrote, which the server holds."""
    if returned["role"] != "assistant" or not _same_calls(returned, written):
        return returned
    if text_of(returned).strip() != text_of(written).strip():
        return returned
    if text_of(returned) != text_of(written) and text_of(returned).strip() and not attachments_of(returned):
        returned = {**returned, "content": text_of(written)}
    calls = []
    for call, function in zip(returned.get("tool_calls") or (), functions_of(written), strict=True):
        # Servers parse the arguments and write them anew, so only the order of their keys reaches the prompt.
        ours, theirs = call["function"]["arguments"], function["arguments"]
        if ours != theirs and json.dumps(json.loads(ours)) != json.dumps(json.loads(theirs)):
            call = {**call, "function": {**call["function"], "arguments": theirs}}
        calls.append(call)
    return {**returned, "tool_calls": calls} if calls else returned


def _without_passages(message: Message, passages: Sequence[str]) -> Message:
    """Takes out the passages that only moved here, unless that would leave the message empty."""
    if not passages or message["role"] not in _CLIENT_ROLES:
        return message

    def shortened(text: str) -> str:
        for passage in passages:
            if f"\n{passage}\n" in f"\n{text}\n":
                text = f"\n{text}\n".replace(f"\n{passage}\n", "\n", 1).strip("\n")
        return text

    shorter = map_text(message, shortened)
    content = shorter.get("content")
    if isinstance(content, list):
        shorter["content"] = [part for part in content if part.get("text") != ""]
    return shorter if text_of(shorter).strip() else message
