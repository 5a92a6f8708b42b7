"""What the formats share: clean messages, and a history that turns into calls."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec

from prefixbench.chat import (
    Call,
    Json,
    Message,
    Reply,
    Request,
    estimate_tokens,
    request_tokens,
    text_of,
    with_text,
)
from prefixbench.errors import several
from prefixbench.logs.look_alikes import USE_RECORD
from prefixbench.text import Writer
from prefixbench.wire.requests.parts import as_text, function_call, parts_of
from prefixbench.wire.usage import read_usage

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
FAILED = "A request that had failed when it was logged is left out"
FOREIGN_BLOCKS = ("tool_use", "tool_result", "tool-call", "tool-result", "toolCall", "toolRequest", "toolResponse")
MAX_DEPTH = 64
LEAST_STAND_IN_TOKENS = 300
MOST_STAND_IN_TOKENS = 100_000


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
    message: Message = {"role": raw["role"].lower(), "content": content}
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
    return message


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
    counts = read_usage(usage or {})
    if not all(count is None or (type(count) in (int, float) and count == abs(int(count))) for count in counts):
        raise ValueError("its usage has a count that is not a whole number")
    reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = (None if n is None else int(n) for n in counts)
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


class Transcript:
    """A history in which each assistant message is one call."""

    def __init__(self, log: Log, name: str, tools: Iterable[Json] = ()) -> None:
        self.log, self.id, self.tools = log, log.unique(name), tuple(tools)
        self.history: list[Message] = []
        self.calls: list[Call] = []
        self.pause_s: float | None = None
        self._time_s: float | None = None

    def add(self, message: Message, time: Any = None) -> None:
        """A message that no call of this log wrote."""
        self.history.append(message)
        self.advance(time)

    def advance(self, time: Any) -> None:
        if (time_s := seconds_of(time)) is not None:
            self._time_s = max(time_s, self._time_s or time_s)

    def take(self, message: Message, time: Any = None, usage: Any = None) -> Call | None:
        """Adds any message, and gives the call that it begins. Assistant messages in a row are one reply."""
        if message["role"] != "assistant":
            self.add(message, time)
        elif self.calls and self.history and self.history[-1] is self.calls[-1].reply.message:
            self.extend(self.calls[-1], message, time, usage)
        else:
            return self.begin_call(message, time, usage)
        return None

    def begin_call(self, message: Message, time: Any, usage: Any) -> Call | None:
        if not self.history:
            self.log.counts["A reply has no message before it, so it is history but not a call"] += 1
            self.add(message, time)
            return None
        request, reply = Request(tuple(self.history), self.tools), Reply({"role": "assistant", "content": ""})
        sent_s = self._time_s or seconds_of(time)
        call = Call(self.id, request, reply, sent_s, pause_s=self.pause_s, server=self.log.server)
        self.extend(call, message, time, usage)
        self.history.append(reply.message)
        self.calls.append(call)
        self.log.calls.append(call)
        self.pause_s = None
        return call

    def extend(self, call: Call, more: Message, time: Any, usage: Any) -> None:
        """Adds to a reply that is logged in several pieces."""
        if usage:
            with_usage(call.reply, usage)
        message = call.reply.message
        for key, value in more.items():
            if key == "tool_calls":
                message[key] = [*message.get(key, ()), *value]
            elif key in ("content", "reasoning_content") and message.get(key):
                texts = (text_of({"content": each}) for each in (message[key], value))
                message[key] = "\n".join(filter(None, texts))
            else:
                message[key] = value
        self.advance(time)
        if self._time_s is not None and call.sent_s is not None:
            call.reply.total_s = self._time_s - call.sent_s

    def add_stand_in(self, kind: str) -> None:
        """Makes up for a system prompt and tools that the log lacks, by the first call that has a count."""
        first = next((call for call in self.calls if call.reply.prompt_tokens), None)
        missing = (first.reply.prompt_tokens or 0) - request_tokens(first.request) if first else 0
        if missing < LEAST_STAND_IN_TOKENS:
            return
        self.log.counts["A stand-in, sized from recorded usage, replaces a missing system prompt and tools"] += 1
        text = _stand_in(kind, min(missing, MOST_STAND_IN_TOKENS))
        tops: dict[str, Message] = {}
        for call in self.calls:
            messages = list(call.request.messages)
            own = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            top = tops.setdefault(text_of(own), with_text(own, after=text))
            call.request = replace(call.request, messages=(top, *messages))


@lru_cache(maxsize=256)
def _stand_in(kind: str, tokens: int) -> str:
    """Stand-ins of one kind begin alike, as the real prompts do."""
    writer, sentences = Writer(f"{kind} stand-in"), []
    while tokens > 0:
        sentences.append(writer.sentence())
        tokens -= estimate_tokens.__wrapped__(sentences[-1])
    return " ".join(sentences)
