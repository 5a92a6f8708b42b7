"""What the formats share: clean messages, and the log that their calls go into."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from prefixbench.core.errors import several
from prefixbench.core.messages import Json, Message, as_message
from prefixbench.core.requests import Call, Reply
from prefixbench.logs.look_alikes import USE_RECORD
from prefixbench.wire.requests.parts import as_text, function_call, parts_of
from prefixbench.wire.usage import read_messages_usage, read_responses_usage, read_usage

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
FAILED = "A request that had failed when it was logged is left out"
FOREIGN_BLOCKS = ("tool_use", "tool_result", "tool-call", "tool-result", "toolCall", "toolRequest", "toolResponse")
MAX_DEPTH = 64


def digest(value: Any) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value)).digest()


def checked_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in nested for item in items]):
            return value
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def _without_cache_mark(part: Json) -> Json:
    return {key: value for key, value in part.items() if key != "cache_control"}


def clean_message(raw: Any) -> Message:
    """Only the keys that a server reads."""
    if not isinstance(raw, dict) or str(raw.get("role")).lower() not in ROLES:
        raise ValueError(f"a message has none of the roles {', '.join(ROLES)}")
    if "parts" in raw and "content" not in raw:
        raise ValueError(f"a message has parts in place of content; {USE_RECORD}")
    content = raw.get("content")
    if isinstance(content, list):
        # A client moves its cache marks with each request, and they are no part of the prompt.
        content = [_without_cache_mark(part) for part in parts_of(checked_depth(content))]
        if any(part["type"] in FOREIGN_BLOCKS for part in content):
            raise ValueError(f"it has Anthropic's or an agent's own tool blocks, but is no request; {USE_RECORD}")
        if not all(isinstance(part.get("text", ""), str) for part in content):
            raise ValueError("a content part's text is not a string")
    elif content is not None:
        content = as_text(content)
    message: Json = {"role": raw["role"].lower(), "content": content}
    if call_ids := raw.get("tool_call_ids"):  # SWE-agent
        message["tool_call_id"] = str(call_ids[0])
    message |= {
        key: as_text(raw[key])
        for key in ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
        if raw.get(key)
    }
    calls = raw.get("tool_calls") or ([{"function": raw["function_call"]}] if raw.get("function_call") else [])
    if isinstance(calls, str):  # as Hermes Agent's database holds them
        calls = json.loads(calls)
    if calls:
        named = ((call.get("id") or f"call{n:05}", call.get("function") or call) for n, call in enumerate(calls))
        message["tool_calls"] = [function_call(call_id, f["name"], f.get("arguments")) for call_id, f in named]
    if message["role"] == "function":
        message |= {"role": "tool", "tool_call_id": "call00000"}
    if content is None and not calls:
        message["content"] = ""
    return as_message(message)


def clean_tools(raw: Any) -> tuple[Json, ...]:
    tools = checked_depth((json.loads(raw) if isinstance(raw, str) and raw else raw) or [])
    wrapped = tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)
    if not all(isinstance(tool["function"]["name"], str) for tool in wrapped):
        raise ValueError("a tool has no name")
    return wrapped


def seconds_of(value: Any) -> float | None:
    """An ISO date, or a Unix time in any of the usual units."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not isinstance(value, int | float):
        return None
    return value / next((unit for unit in (1e9, 1e6, 1e3) if value > 1e8 * unit), 1)


def with_usage(reply: Reply, usage: Any) -> Reply:
    """Sets a reply's counts from the usage of any of the three APIs."""
    if not usage or "prompt_tokens" in usage or not usage.keys() & {"input_tokens", "output_tokens"}:
        counts = read_usage(usage or {})
    elif "input_tokens_details" in usage:
        counts = read_responses_usage(usage)
    else:
        counts = read_messages_usage(usage)
    reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = counts
    return reply


@dataclass
class LeftOut:
    """Counts what a log holds but its calls do not. It is true if anything could not be read, so no gate may pass."""

    lines: int = 0
    files: int = 0
    parts: int = 0  # pieces of prompts, such as an item that has no chat form

    def __bool__(self) -> bool:
        return bool(self.lines or self.files or self.parts)

    def __str__(self) -> str:
        counts = {"line": self.lines, "file": self.files, "prompt part": self.parts}
        return ", ".join(several(count, noun) for noun, count in counts.items() if count)


@dataclass
class Log:
    server: str | None = None  # the engine to assume for a call that names none
    template: str | None = None  # the text of that server's chat template
    left_out: LeftOut = field(default_factory=LeftOut)
    calls: list[Call] = field(default_factory=list)  # one with an empty `conversation` is threaded later
    notes: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of things that were changed or left out, by sentence
    identities: dict[int, Hashable] = field(default_factory=dict)  # by the id of a call; equal ones count once
    stored_responses: dict[str, list[Json]] = field(default_factory=dict)  # the items that each response id stands for
    forked_from: dict[str, str] = field(default_factory=dict)  # for each Codex session, the first of its family
    _names: Counter[str] = field(default_factory=Counter)
    _plain_messages: dict[tuple[object, str], Message] = field(default_factory=dict)
    _pool: dict[tuple[object, bytes], Any] = field(default_factory=dict)

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def identify(self, call: Call, identity: Hashable) -> None:
        """Notes what tells a call from all others, so that a copy of it can be found."""
        self.identities[id(call)] = identity

    def note_unread(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            self.left_out.parts += 1
            self.counts[f"A part of a prompt, {kind[:40]}, has no chat form or is not in the log, and is left out"] += 1

    def message(self, raw: Any) -> Message:
        """Gives the one clean object for a message. Most are a role and a text, which are quicker to look up."""
        if isinstance(raw, dict) and len(raw) == 2 and isinstance(text := raw.get("content"), str):
            key = raw.get("role"), text
            message = self._plain_messages.get(key)
            if message is None:
                message = self._plain_messages[key] = clean_message(raw)
            return message
        shared: Message = self.shared(raw, clean_message)
        return shared

    def shared(self, raw: Any, clean: Callable[[Any], Any]) -> Any:
        """One object for all equal values, since each request of a log repeats its history."""
        key = clean, digest(raw)
        if key not in self._pool:
            self._pool[key] = clean(raw)
        return self._pool[key]


class Format:
    """Reads the values of one file into a Log. A ValueError, KeyError or the like marks one bad value."""

    def __init__(self, log: Log, name: str) -> None:
        self.log, self.name = log, name

    @staticmethod
    def claims(value: Json) -> bool:
        raise NotImplementedError

    def read(self, value: Json) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        pass
