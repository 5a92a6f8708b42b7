"""Names the differences between a request and the one before it, from the requests alone."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from prefixbench.alignment import Edit
from prefixbench.chat import Json, Message, Request, functions_of, reasoning_of, split_system, text_of, transcript
from prefixbench.prefix import common_prefix
from prefixbench.prompts import same_json

CONTEXT_CHARS = 40
EXCERPT_CHARS = 120
_WORD = re.compile(r"[\w-]+")
_CALENDAR = (
    "monday tuesday wednesday thursday friday saturday sunday january february march april may june july august "
    "september october november december"
).split()
_TIME_WORDS = {*_CALENDAR, *(word[:3] for word in _CALENDAR), "am", "pm"}
_VALUE = re.compile(r"\d|\A[0-9a-f-]{5,}\Z", re.IGNORECASE)
_LABELLED = re.compile(
    r"((?:(?<![a-z])(?i:id|cch|nonce|uuid|hash|checksum|session|seed|cwd|workdir|directory)|[a-z]I[dD])"
    r"[\"']? ?[:=] ?[\"']?)[\w/+.-]+"
)
_RUN_OF_VALUES = re.compile(r"\0(?:\W{0,3}\0)+")
_THINKING = re.compile(r"<(think|thinking|reasoning)>.*?</\1>", re.DOTALL)
_GAP_MARK = re.compile(r"omitted|removed|truncated|dropped|elided|trimmed", re.IGNORECASE)


@dataclass(frozen=True)
class Change:
    cause: str
    where: str
    before: str
    after: str
    undone: Request | None = None  # the request without this change


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Both texts, from just before their first difference."""
    start = max(0, common_prefix(before, after) - CONTEXT_CHARS)
    return before[start : start + EXCERPT_CHARS], after[start : start + EXCERPT_CHARS]


def _without_values(text: str) -> str:
    def mask(word: re.Match[str]) -> str:
        return "\0" if _VALUE.search(word[0]) or word[0].lower() in _TIME_WORDS else word[0]

    return _RUN_OF_VALUES.sub("\0", _WORD.sub(mask, _LABELLED.sub("\\1\0", text)))


def _canonical(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return "".join(text.split())


def _slight(before: str, after: str) -> str | None:
    """The cause, if the texts differ only in spelling or in volatile values."""
    if _canonical(before) == _canonical(after):
        return "formatting"
    lines = before.split("\n"), after.split("\n")
    pairs = zip(*lines, strict=False)
    if len(lines[0]) == len(lines[1]) and all(a == b or _without_values(a) == _without_values(b) for a, b in pairs):
        return "volatile_value"
    return None


def tools_change(previous: Request, request: Request) -> Change | None:
    if previous.tools is request.tools or same_json(previous.tools, request.tools):
        return None
    old, new = ({tool["function"]["name"]: tool for tool in each.tools} for each in (previous, request))
    texts = [json.dumps(list(each.tools), ensure_ascii=False) for each in (previous, request)]
    altered = [name for name in new if name in old and old[name] != new[name]]
    if old == new:
        cause, where = "tools_reordered", "tools: " + ("order of schema keys" if list(old) == list(new) else "order")
    elif old.keys() == new.keys() and _unordered(old) == _unordered(new):
        cause, where = "tools_reordered", f"tools: order of a list in {altered[0]}"
    else:
        cause = (list(old) == list(new) and _slight(*texts)) or "tools_changed"
        groups = {"added": new.keys() - old.keys(), "removed": old.keys() - new.keys(), "changed": set(altered)}
        where = "tools: " + "; ".join(f"{verb} {_listed(sorted(names))}" for verb, names in groups.items() if names)
    return Change(cause, where, *excerpts(*texts), replace(request, tools=previous.tools))


def _unordered(value: object) -> object:
    if isinstance(value, dict):
        return sorted((key, _unordered(item)) for key, item in value.items())
    return sorted(map(repr, map(_unordered, value))) if isinstance(value, list) else value


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def options_change(previous: Request, request: Request) -> Change | None:
    old, new = previous.options, request.options
    if not (keys := [key for key in old | new if old.get(key) != new.get(key)]):
        return None
    texts = excerpts(json.dumps(old), json.dumps(new))
    return Change("template", f"request option {_listed(keys)}", *texts, replace(request, options=old))


def growth(edit: Edit) -> str | None:
    """What was added to the end of a message, if that is the whole edit."""
    if not edit.same_message:
        return None
    before, after = text_of(edit.old[0]), text_of(edit.new[0])
    return after[len(before) :] if len(after) > len(before) and after.startswith(before) else None


def message_changes(previous: Request, request: Request, edits: list[Edit]) -> Iterator[Change]:
    """In the order of the messages."""
    messages = list(request.messages)
    system_end = len(split_system(messages)[0])
    for edit in edits:
        at_end = edit.end == len(messages)
        if (at_end and not edit.old) or (growth(edit) and edit.old[0] is previous.messages[-1]):
            continue
        if edit.same_message:
            cause, texts = _edited(edit.old[0], edit.new[0], edit.start < system_end)
            where = f"message {edit.start} ({edit.new[0]['role']})"
        else:
            cause, what = _replaced(edit, at_end, edit.start <= system_end)
            where, texts = (
                f"message {edit.start}: {what}",
                (_opening(edit.old or messages[edit.end :]), _opening(messages[edit.start :])),
            )
        undone = [*messages[: edit.start], *edit.old, *messages[edit.end :]]
        yield Change(cause, where, *excerpts(*texts), replace(request, messages=undone))


def _opening(messages: Sequence[Message]) -> str:
    return transcript(messages[0]) if messages else ""


def _edited(old: Message, new: Message, is_system: bool) -> tuple[str, tuple[str, str]]:
    if reasoning_of(old) != reasoning_of(new):
        thoughts = reasoning_of(old), reasoning_of(new)
        return (_slight(*thoughts) or "history_edited") if thoughts[1] else "reasoning_dropped", thoughts
    texts = text_of(old), text_of(new)
    if texts[0] == texts[1]:
        pairs = [(a["arguments"], b["arguments"]) for a, b in zip(functions_of(old), functions_of(new), strict=False)]
        whole = json.dumps(old, sort_keys=True), json.dumps(new, sort_keys=True)
        texts = next((pair for pair in pairs if pair[0] != pair[1]), whole)
        if texts is whole and type(old.get("content")) is not type(new.get("content")):
            return "formatting", texts
    elif _THINKING.sub("", texts[0]).strip() == _THINKING.sub("", texts[1]).strip() and len(
        _THINKING.findall(texts[0])
    ) > len(_THINKING.findall(texts[1])):
        return "reasoning_dropped", texts
    return _slight(*texts) or ("system_changed" if is_system else "history_edited"), texts


def _replaced(edit: Edit, at_end: bool, at_top: bool) -> tuple[str, str]:
    old, new = edit.old, edit.new
    if at_top and all(message["role"] in ("system", "developer") for message in (*old, *new)):
        return "system_changed", f"a system message was {'added' if new else 'removed'}"
    if not old:
        return "history_edited", f"{len(new)} inserted before older messages"
    first = text_of(new[0]) if new else ""
    only_newer = at_end and new and new[0]["role"] in ("assistant", "tool") and old[0]["role"] == new[0]["role"]
    if not new or only_newer or (len(first) < 200 and _GAP_MARK.search(first) and (at_end or len(new) == 1)):
        return "history_dropped", f"{len(old)} removed"
    sizes = [sum(len(transcript(message)) for message in messages) for messages in (old, new)]
    shorter = len(old) > len(new) or (len(old) > 1 and (at_end or sizes[1] < sizes[0]))
    return "compaction" if shorter else "history_edited", f"{len(old)} replaced by {len(new)}"


def template_change(before: str, after: str, template: str, tools: Sequence[Json]) -> Change:
    """From two rendered prompts whose messages only grew."""
    start = common_prefix(before, after)
    lost, what = before[start:], "rewrites earlier text"
    if any(f'"{tool["function"]["name"]}"' in lost[:600] and "parameters" in lost[:2000] for tool in tools[:1]):
        what = "moves the tools"
    elif re.search(r"think|analysis|thought", before[max(0, start - 12) : start + 40]):
        option = next((name for name in ("preserve_thinking", "clear_thinking") if name in template), None)
        what = "drops earlier reasoning" + (f" (see its option {option})" if option else "")
    return Change("template", f"the template {what}", *excerpts(before, after))
