"""Names the differences between a request and an earlier one, from the requests alone."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from prefixbench.core.alignment import Edit, fingerprint
from prefixbench.core.causes import Cause, Detail
from prefixbench.core.messages import Json, Message, functions_of, reasoning_of, split_system, text_of, transcript
from prefixbench.core.requests import Request
from prefixbench.core.similarity import (
    differing_middles,
    excerpts,
    only_order_differs,
    only_spelling_differs,
    only_values_differ,
    starts_with_changed_value,
)

NAMESPACE_OPTIONS = ("cache_salt", "extra_key", "lora", "lora_path")  # each value has a cache of its own
LEAST_MOVED_CHARS = 24  # shorter text, such as "Go on.", recurs by chance
LEAST_MOVED_SHARE = 0.8
MOST_TRAILING_NOTES = 2
_DEFAULT_OPTIONS: Json = {"tool_choice": "auto"}
_THINKING = re.compile(r"<(think|thinking|reasoning)>.*?</\1>", re.DOTALL)
_GAP_MARK = re.compile(r"omitted|removed|truncated|dropped|elided|trimmed", re.IGNORECASE)


class Part(StrEnum):
    TOOLS = auto()
    OPTIONS = auto()
    MESSAGES = auto()
    RENDERING = auto()


@dataclass(frozen=True)
class Difference:
    cause: Cause
    part: Part
    where: str  # the place in words, for people
    before: str = ""
    after: str = ""
    detail: Detail | None = None
    edit: Edit | None = None  # the place of a difference in the messages
    undone: Request | None = None  # the later request without this difference


def differences(previous: Request, request: Request, edits: list[Edit]) -> Iterator[Difference]:
    """Yields all that is not mere growth. `edits` is what `align` gives for the two requests' messages."""
    yield from filter(None, (tools_difference(previous, request), options_difference(previous, request)))
    yield from message_differences(previous, request, edits)


def slight_cause(before: str, after: str) -> Cause | None:
    """Returns the cause if the texts differ only in spelling or in volatile values."""
    if only_spelling_differs(before, after):
        return Cause.FORMATTING
    return Cause.VOLATILE_VALUE if only_values_differ(before, after) else None


def tools_difference(previous: Request, request: Request) -> Difference | None:
    if previous.tools is request.tools:
        return None
    before, after = (json.dumps(list(each.tools), ensure_ascii=False) for each in (previous, request))
    if before == after:
        return None
    old, new = ({tool["function"]["name"]: tool for tool in each.tools} for each in (previous, request))
    altered = [name for name in new if name in old and old[name] != new[name]]
    if old == new:
        cause, where = Cause.TOOLS_REORDERED, "order of schema keys" if list(old) == list(new) else "order"
    elif old.keys() == new.keys() and _unordered(old) == _unordered(new):
        cause, where = Cause.TOOLS_REORDERED, f"order of a list in {altered[0]}"
    else:
        cause = (list(old) == list(new) and slight_cause(before, after)) or Cause.TOOLS_CHANGED
        groups = {"added": new.keys() - old.keys(), "removed": old.keys() - new.keys(), "changed": set(altered)}
        where = "; ".join(f"{verb} {_listed(sorted(names))}" for verb, names in groups.items() if names)
    undone = replace(request, tools=previous.tools)
    return Difference(cause, Part.TOOLS, f"tools: {where}", *excerpts(before, after), undone=undone)


def _unordered(value: object) -> object:
    if isinstance(value, dict):
        return sorted((key, _unordered(item)) for key, item in value.items())
    return sorted(map(repr, map(_unordered, value))) if isinstance(value, list) else value


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def options_difference(previous: Request, request: Request) -> Difference | None:
    old, new = _DEFAULT_OPTIONS | previous.options, _DEFAULT_OPTIONS | request.options
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    if not keys:
        return None
    detail = None
    if any(key in NAMESPACE_OPTIONS for key in keys):
        detail = Detail.CACHE_NAMESPACE
    elif "tool_choice" in keys:
        detail = Detail.TOOL_CHOICE
    texts = excerpts(*(json.dumps({key: options.get(key) for key in keys}) for options in (old, new)))
    where, undone = f"request option {_listed(keys)}", replace(request, options=previous.options)
    return Difference(Cause.OPTION_CHANGED, Part.OPTIONS, where, *texts, detail=detail, undone=undone)


def growth(edit: Edit) -> str | None:
    """Returns what was added to the end of a message, if that is the whole edit."""
    if not edit.same_message or attachments_of(edit.old[0]) != attachments_of(edit.new[0]):
        return None
    before, after = text_of(edit.old[0]), text_of(edit.new[0])
    return after[len(before) :] if len(after) > len(before) and after.startswith(before) else None


def message_differences(previous: Request, request: Request, edits: list[Edit]) -> Iterator[Difference]:
    """Yields the differences in the order of the messages."""
    messages = list(request.messages)
    system_end = len(split_system(messages)[0])
    for edit in edits:
        at_end = edit.end == len(messages)
        if (at_end and not edit.old) or (growth(edit) and edit.old[0] is previous.messages[-1]):
            continue
        if edit.same_message:
            found = message_difference(edit.old[0], edit.new[0], edit.start, edit.start < system_end)
        else:
            cause, what = _replaced(edit, at_end, edit.start <= system_end)
            texts = excerpts(_opening(edit.old or messages[edit.end :]), _opening(messages[edit.start :]))
            detail = Detail.CONTEXT_REBUILT if cause is Cause.HISTORY_EDITED else None
            found = Difference(cause, Part.MESSAGES, f"message {edit.start}: {what}", *texts, detail=detail)
        if _moved(edit, edits, messages):
            where = f"message {edit.start}: text that stood here is now in another place"
            found = replace(found, cause=Cause.HISTORY_MOVED, where=where, detail=None)
        undone = [*messages[: edit.start], *edit.old, *messages[edit.end :]]
        yield replace(found, edit=edit, undone=replace(request, messages=undone))


def _moved(edit: Edit, edits: list[Edit], messages: list[Message]) -> bool:
    """Tells whether most of what this edit takes away, or brings, is what another one brings, or takes away."""
    others = [other for other in edits if other is not edit]
    arrived = [message for other in others for message in other.new]
    if edit.same_message:
        removed, added = (text.strip() for text in differing_middles(text_of(edit.old[0]), text_of(edit.new[0])))
        long_enough = len(removed) >= max(LEAST_MOVED_CHARS, 2 * len(added))
        if long_enough and any(removed in text_of(message) for message in arrived):
            return True
    if not edit.old and edit.new[0]["role"] == "assistant":
        # A reply went in ahead of the last messages, so those are a note that is kept at the end.
        behind = messages[edit.end :]
        if len(behind) <= MOST_TRAILING_NOTES and all(message["role"] != "assistant" for message in behind):
            return True
    left = [message for other in others for message in other.old]
    return _mostly_among(edit.old, arrived) or _mostly_among(edit.new, left)


def _mostly_among(messages: Sequence[Message], others: Sequence[Message]) -> bool:
    known = set(map(fingerprint, others))
    found_chars = _chars([message for message in messages if fingerprint(message) in known])
    return found_chars >= LEAST_MOVED_CHARS and found_chars >= LEAST_MOVED_SHARE * _chars(messages)


def _chars(messages: Sequence[Message]) -> int:
    return sum(len(transcript(message)) for message in messages)


def _opening(messages: Sequence[Message]) -> str:
    return transcript(messages[0]) if messages else ""


def attachments_of(message: Message) -> list[Json]:
    """Gives the parts that are not text, such as images."""
    content = message.get("content")
    return [part for part in content if "text" not in part] if isinstance(content, list) else []


def message_difference(old: Message, new: Message, index: int, is_system: bool = False) -> Difference:
    """Names the difference between two versions of one message."""

    def found(cause: Cause, before: str, after: str, detail: Detail | None = None) -> Difference:
        where = f"message {index} ({new['role']})" + (": an image changed" if detail is Detail.IMAGE else "")
        return Difference(cause, Part.MESSAGES, where, *excerpts(before, after), detail=detail)

    old_thought, new_thought = reasoning_of(old), reasoning_of(new)
    if old_thought and not new_thought:
        return found(Cause.REASONING_DROPPED, old_thought, "")
    if old_thought != new_thought:
        return found(slight_cause(old_thought, new_thought) or Cause.HISTORY_EDITED, old_thought, new_thought)
    before, after = text_of(old), text_of(new)
    if attachments_of(old) != attachments_of(new):
        return found(Cause.HISTORY_EDITED, before, after, Detail.IMAGE)
    if before == after:
        arguments = zip(functions_of(old), functions_of(new), strict=False)
        changed = [(a["arguments"], b["arguments"]) for a, b in arguments if a["arguments"] != b["arguments"]]
        before, after = changed[0] if changed else (json.dumps(old, sort_keys=True), json.dumps(new, sort_keys=True))
        if not changed and type(old.get("content")) is not type(new.get("content")):
            return found(Cause.FORMATTING, before, after)
    elif _lost_thinking(before, after):
        return found(Cause.REASONING_DROPPED, before, after)
    if cause := slight_cause(before, after):
        return found(cause, before, after, Detail.BILLING_HASH if "cch=" in excerpts(before, after)[1] else None)
    if only_order_differs(before, after):
        return found(Cause.SYSTEM_CHANGED if is_system else Cause.HISTORY_MOVED, before, after, Detail.LINES_REORDERED)
    if is_system:
        return found(Cause.SYSTEM_CHANGED, before, after)
    if new["role"] == "user" and starts_with_changed_value(before, after):
        return found(Cause.VOLATILE_VALUE, before, after, Detail.CONTEXT_REBUILT)
    rebuilt = new["role"] not in ("assistant", "tool") and len(after) > len(before) / 2
    return found(Cause.HISTORY_EDITED, before, after, Detail.CONTEXT_REBUILT if rebuilt else None)


def _lost_thinking(before: str, after: str) -> bool:
    same_otherwise = _THINKING.sub("", before).strip() == _THINKING.sub("", after).strip()
    return same_otherwise and len(_THINKING.findall(before)) > len(_THINKING.findall(after))


def _replaced(edit: Edit, at_end: bool, at_top: bool) -> tuple[Cause, str]:
    old, new = edit.old, edit.new
    if at_top and all(message["role"] in ("system", "developer") for message in (*old, *new)):
        return Cause.SYSTEM_CHANGED, f"a system message was {'added' if new else 'removed'}"
    if not old:
        return Cause.HISTORY_EDITED, f"{len(new)} inserted before older messages"
    first = text_of(new[0]) if new else ""
    only_newer = at_end and new and new[0]["role"] in ("assistant", "tool") and old[0]["role"] == new[0]["role"]
    if not new or only_newer or (len(first) < 200 and _GAP_MARK.search(first) and (at_end or len(new) == 1)):
        return Cause.HISTORY_DROPPED, f"{len(old)} removed"
    shorter = len(old) > len(new) or (len(old) > 1 and (at_end or _chars(new) < _chars(old)))
    return Cause.COMPACTION if shorter else Cause.HISTORY_EDITED, f"{len(old)} replaced by {len(new)}"
