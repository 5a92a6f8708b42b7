"""Requests, replies and conversation scripts. Messages and tools are plain OpenAI-style dicts."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Protocol

Json = dict[str, Any]
Message = Json
Kind = Literal["turn", "summary", "estimator", "recovery", "prewarm", "probe", "side"]
CacheUse = Literal["use", "bypass", "wrong_slot"]
Api = Literal["chat", "responses", "messages"]


@dataclass(frozen=True, slots=True)
class Request:
    """What is sent to the model. Its messages are shared with the script: copy one before changing it."""

    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    max_tokens: int = 1
    fixed_length: bool = True  # generate exactly `max_tokens`, where the server can
    json_reply: bool = False
    cache: CacheUse = "use"
    options: Json = field(default_factory=dict)  # other body fields that shape the prompt

    def generating(self, tokens: int) -> "Request":
        """The same prompt, with exactly this many output tokens."""
        return replace(self, max_tokens=tokens, fixed_length=True, json_reply=False)


@dataclass(slots=True)
class Reply:
    """What came back. A count that the server did not report is None."""

    message: Message = field(default_factory=lambda: {"role": "assistant", "content": ""})
    finish_reason: str | None = None
    error: str | None = None
    server_lost: bool = False  # it hung or is gone, so later requests are pointless
    abandoned: bool = False  # closed early, because the pause that it ran in was over
    scripted: bool = False  # the message is a stand-in for what the model wrote
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    ttft_s: float | None = None
    first_chunk_s: float | None = None
    total_s: float | None = None
    queue_s: float | None = None  # these three are the server's own times
    prefill_s: float | None = None
    decode_s: float | None = None
    slot: int | None = None
    replica: int | None = None
    extras: Json = field(default_factory=dict)  # the stream's other top-level fields
    script_cached: bool = False  # the cache now holds the scripted reply, as if the model had written it
    script_tokens: int | None = None  # the length of that reply
    script_s: float = 0.0  # the time that putting it there took, which no arm pays for


@dataclass(frozen=True, slots=True)
class ScriptedReply:
    """The reply that a replay goes on with, whatever the model writes."""

    message: Message
    was_cut_off: bool = False  # at the output limit, so it has no end token
    output_tokens: int | None = None  # as its log counted them
    matched_tokens: int | None = None  # set where the log shows that only its start matched what the model wrote


@dataclass(frozen=True, slots=True)
class Route:
    """How a request travels, apart from what it says."""

    conversation: str = ""
    seat: int | None = None  # requests with the same seat are pinned to the same slot
    abandon: Callable[[], bool] | None = None  # asked after each token
    script: ScriptedReply | None = None  # the reply to leave in the cache, in place of what the model writes


@dataclass(slots=True)
class Call:
    """A request that was really sent, from a log or a run, and what is known of its reply."""

    conversation: str
    request: Request
    reply: Reply
    sent_s: float | None = None
    kind: Kind = "turn"
    model: str = ""  # with the options that make a server load it anew
    pause_s: float | None = None  # before it, where a log gives that instead of times
    branched_from: Request | None = None  # on the first call of a conversation that forks another
    api: Api = "chat"  # the API that the client spoke; `request` is always in chat form
    server: str | None = None  # the engine that answered, where it is known
    body: Json | None = None  # what the client sent, for the APIs other than chat; its parts are shared between calls
    utc_offset_s: float | None = None  # of the machine that recorded it, which tells where its midnight falls


@dataclass(frozen=True, slots=True)
class Fact:
    """Something that a conversation was told. It is kept if `answer` is still in the prompt."""

    answer: str
    question: str | None = None
    kind: str = "fact"
    outdated: str | None = None  # an earlier value, which makes an answer wrong


@dataclass(frozen=True, slots=True)
class Need:
    """An earlier detail that a turn needs, and the tool call that gave it."""

    detail: str
    tool: str
    arguments: Json
    output: str


@dataclass(frozen=True, slots=True)
class Turn:
    """One model call: the messages that arrived since the last reply, and the scripted reply."""

    inputs: tuple[Message, ...]
    reply: Message | None  # None where the history goes on without it, or the model is live
    pause_s: float = 0.0  # how long the tool or the user took before this turn
    system: tuple[Message, ...] | None = None  # from a host that rewrites its system prompt
    need: Need | None = None
    recorded: Call | None = None
    matched_tokens: int | None = None  # see ScriptedReply


class Responder(Protocol):
    async def respond(self, history: Sequence[Message], archive: Mapping[str, str]) -> Turn | None:
        """The turn that follows a live model's reply. None ends the conversation."""


@dataclass(frozen=True, slots=True)
class Conversation:
    id: str
    system: tuple[Message, ...]
    tools: tuple[Json, ...]
    turns: tuple[Turn, ...]
    facts: tuple[Fact, ...] = ()
    start_s: float | None = None  # when it began, in its log
    live: Responder | None = None  # with one, the model's own replies go into the history


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def tool_call(call_id: str, name: str, arguments: Json, thought: str = "") -> Message:
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": thought, "tool_calls": calls}


def tool_result(call_id: str, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def function_tool(name: str, description: str, properties: Json, required: Sequence[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def functions_of(message: Message) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


def with_text(message: Message, before: str = "", after: str = "") -> Message:
    """A copy with text around its content. Content parts stay parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": before + content + after}
    head, tail = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return {**message, "content": [*head, *content, *tail]}


def map_text(message: Message, change: Callable[[str], str]) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": change(content)}
    return {**message, "content": [{**p, "text": change(p["text"])} if "text" in p else p for p in content]}


def path_of(function: Json) -> str:
    """The file that a tool call names, if any."""
    found = re.search(r'"(?:file_?path|path|file|filename)": ?"([^"]*)"', function["arguments"], re.IGNORECASE)
    return found[1] if found else ""


def split_system(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The leading system messages, and the rest."""
    end = 0
    while end < len(messages) and messages[end]["role"] in ("system", "developer"):
        end += 1
    return list(messages[:end]), list(messages[end:])


def transcript(message: Message) -> str:
    """A message as role-labelled plain text."""
    lines = [f"{message['role'].upper()}: {text_of(message)}"]
    lines += [f"  CALL {function['name']} {function['arguments']}" for function in functions_of(message)]
    return "\n".join(lines)


# Scripts that are written without spaces take about a token for each sign: Thai to Myanmar, Khmer, and CJK.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
# Other alphabets than the Latin one have shorter tokens.
PIECE = re.compile(rf"[A-Za-z]{{1,10}}|\d|\n\s*|[{_UNSPACED}]|[^\w\s]{{1,3}}|_|[^\W\d_{_UNSPACED}]{{1,3}}")
LONG_TEXT_CHARS = 8192  # longer text is counted by sample
MESSAGE_FRAME_TOKENS = 6  # role and separators


@lru_cache(maxsize=1 << 16)
def estimate_tokens(text: str) -> int:
    """A count that needs no tokenizer, so that workloads and strategies act alike on every model."""
    if len(text) <= LONG_TEXT_CHARS:
        return PIECE.subn("", text)[1]
    sample = "".join(text[start : start + 200] for start in range(0, len(text), len(text) // 12))
    return PIECE.subn("", sample)[1] * len(text) // len(sample)


def message_tokens(message: Message) -> int:
    content = message.get("content") or ""
    total = MESSAGE_FRAME_TOKENS + estimate_tokens(reasoning_of(message))
    total += (
        estimate_tokens(content)
        if isinstance(content, str)
        else sum(estimate_tokens(p.get("text", "")) for p in content)
    )
    for function in functions_of(message):
        total += 3 * MESSAGE_FRAME_TOKENS + estimate_tokens(function["arguments"])
    return total


def tools_tokens(tools: Sequence[Json]) -> int:
    return estimate_tokens(json.dumps(tools)) if tools else 0


def request_tokens(request: Request) -> int:
    return tools_tokens(request.tools) + sum(map(message_tokens, request.messages))
