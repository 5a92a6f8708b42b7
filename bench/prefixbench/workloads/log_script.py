"""Turns the calls of a log into conversation scripts."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

from prefixbench.core.alignment import align
from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.messages import Json, Message, functions_of, reasoning_of, split_system, text_of
from prefixbench.core.requests import Call

LEAST_BLOCK_TOKENS = 8


def conversations_of(calls: Sequence[Call]) -> list[Conversation]:
    """A side request goes with the turn that was sent last before it, so that it meets the same cache."""
    turn_places = [place for place, call in enumerate(calls) if call.kind != "side"] or list(range(len(calls)))
    opening_calls = tuple(calls[: turn_places[0]])
    threads: dict[str, list[Call]] = {}
    calls_after: dict[int, tuple[Call, ...]] = {}
    for place, next_place in zip(turn_places, [*turn_places[1:], len(calls)], strict=True):
        threads.setdefault(calls[place].conversation, []).append(calls[place])
        calls_after[id(calls[place])] = tuple(calls[place + 1 : next_place])
    conversations: list[Conversation] = []
    for name, own in threads.items():
        conversation = _conversation(name, own)
        turns = [replace(turn, calls_after=calls_after[id(turn.recorded)]) for turn in conversation.turns]
        if not conversations:
            turns[0] = replace(turns[0], calls_before=opening_calls)
        conversations.append(replace(conversation, turns=tuple(turns)))
    return conversations


def replace_attachments(calls: Sequence[Call]) -> int:
    """Puts a checksum in the place of each image, or other part that is not text. Gives how many it replaced."""
    versions: dict[int, Message] = {}  # a log's requests share their messages, and go on doing so
    originals: list[Message] = []  # kept, so that no id is used twice
    replaced = 0
    for call in calls:
        for message in call.request.messages:
            content = message.get("content")
            if id(message) in versions or not isinstance(content, list) or all("text" in part for part in content):
                continue
            versions[id(message)] = {**message, "content": list(map(_as_text_part, content))}
            originals.append(message)
            replaced += sum("text" not in part for part in content)
        if versions and any(id(message) in versions for message in call.request.messages):
            messages = [versions.get(id(message), message) for message in call.request.messages]
            call.request, call.body = replace(call.request, messages=messages), None
    return replaced


def _as_text_part(part: Json) -> Json:
    if "text" in part:
        return part
    return {"type": "text", "text": f"[attachment {zlib.crc32(repr(part).encode()):08x}]"}


def _conversation(name: str, calls: Sequence[Call]) -> Conversation:
    """The history that an append-only agent would have had: each message once, as it first appeared."""
    parts = [split_system(call.request.messages) for call in calls]
    befores = [[], *(history for _, history in parts)]
    fresh = [_arrived(before, history) for before, (_, history) in zip(befores, parts, strict=False)]
    turns: list[Turn] = []
    counts_single_tokens = math.gcd(*(call.reply.cached_tokens or 0 for call in calls)) < LEAST_BLOCK_TOKENS
    for number, call in enumerate(calls):
        reply: Message | None = call.reply.message
        following = fresh[number + 1] if number + 1 < len(calls) else None
        if following and len(following) > 1 and following[0]["role"] == "assistant":
            reply = following.pop(0)  # as it was sent back
        elif (
            not (text_of(call.reply.message) or "tool_calls" in call.reply.message)
            or following == []
            or (following and ("tool_calls" in call.reply.message) != (following[0]["role"] == "tool"))
        ):
            reply = None
        turn = Turn(tuple(fresh[number]), reply, _pause_s(calls, number), tuple(parts[number][0]), recorded=call)
        if counts_single_tokens and number + 1 < len(calls) and not _is_altered(call.reply.message, reply):
            turn = replace(turn, matched_tokens=_matched_tokens(call, calls[number + 1]))
        turns.append(turn)
    return Conversation(name, tuple(parts[0][0]), tuple(calls[0].request.tools), tuple(turns), start_s=calls[0].sent_s)


def _is_altered(logged: Message, sent_back: Message | None) -> bool:
    """Whether the agent changed a reply that the log holds. A replay then shows by itself where the next hit ends."""
    if sent_back is None or not (text_of(logged) or "tool_calls" in logged):
        return False
    arguments = [[function["arguments"] for function in functions_of(each)] for each in (logged, sent_back)]
    return text_of(logged) != text_of(sent_back) or arguments[0] != arguments[1]


def _matched_tokens(call: Call, following: Call) -> int | None:
    """A server's parser may trim or respell what the model wrote. Then the next hit ends inside the reply."""
    logged, cached_tokens = call.reply, following.reply.cached_tokens
    if cached_tokens is None or logged.prompt_tokens is None or logged.output_tokens is None:
        return None
    if reasoning_of(logged.message) or "</think>" in text_of(logged.message):
        return None  # the template may be the cause, and a replay can try another
    matched_tokens = cached_tokens - logged.prompt_tokens
    return matched_tokens if 0 <= matched_tokens < logged.output_tokens - 1 else None


def _arrived(before: list[Message], after: list[Message]) -> list[Message]:
    """The newest messages that the earlier request lacked. They may stand before a task that is repeated last."""
    edits = align(before, after)
    if not edits:
        return []
    last = edits[-1]
    if not last.same_message:
        return list(last.new) if last.end == len(after) or not last.old else []
    old, new = text_of(last.old[0]), text_of(last.new[0])
    is_newest = last.end == len(after) and last.new[0]["role"] == "user"
    return [{"role": "user", "content": new.removeprefix(old)}] if is_newest and new != old else []


def _pause_s(calls: Sequence[Call], number: int) -> float:
    call, previous = calls[number], calls[number - 1]
    if call.pause_s is not None:
        return call.pause_s
    if not number or call.sent_s is None or previous.sent_s is None:
        return 0.0
    return max(0.0, call.sent_s - previous.sent_s - (previous.reply.total_s or 0))
