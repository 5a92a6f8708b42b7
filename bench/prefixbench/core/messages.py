"""Chat messages, and the functions that read and change them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Required, TypedDict, cast, get_args

import msgspec

Json = dict[str, Any]


class FunctionCall(TypedDict):
    name: str
    arguments: str  # JSON text


class ToolCall(TypedDict):
    id: str
    type: str
    function: FunctionCall


class Message(TypedDict, total=False):
    """A message of OpenAI's chat API. At run time it is a plain dict, so fields that are not named here are kept."""

    role: Required[str]
    content: str | list[Json] | None  # the parts of a list may be images or other things than text
    name: str
    tool_calls: list[ToolCall]
    tool_call_id: str
    reasoning_content: str
    reasoning: str
    thinking: str
    refusal: bool


ReasoningKey = Literal["reasoning_content", "reasoning", "thinking"]
REASONING_KEYS = get_args(ReasoningKey)


def system_message(text: str) -> Message:
    return {"role": "system", "content": text}


def assistant(text: str = "") -> Message:
    return {"role": "assistant", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def tool_call(call_id: str, name: str, arguments: Json, thought: str = "") -> Message:
    function = FunctionCall(name=name, arguments=json.dumps(arguments))
    calls: list[ToolCall] = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": thought, "tool_calls": calls}


def tool_result(call_id: str, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def function_tool(name: str, description: str, properties: Json, required: Sequence[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def functions_of(message: Message) -> list[FunctionCall]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


def as_message(fields: Mapping[str, Any]) -> Message:
    """Takes fields that were put together by their names for a message. The caller has checked their types."""
    return cast(Message, fields)


def without_fields(message: Message, *names: str) -> Message:
    return as_message({key: value for key, value in message.items() if key not in names})


def without_reasoning(message: Message) -> Message:
    return without_fields(message, *REASONING_KEYS)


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


def path_of(function: FunctionCall) -> str:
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


def same_json(one: object, other: object) -> bool:
    """Unlike ==, this minds the order of keys, as a chat template does."""
    return msgspec.json.encode(one) == msgspec.json.encode(other)
