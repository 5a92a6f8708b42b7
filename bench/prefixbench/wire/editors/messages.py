"""Edits a request of Anthropic's Messages API."""

import json
from typing import Any, NamedTuple

from prefixbench.core.messages import Json, Message, reasoning_of
from prefixbench.wire.editors.base import Editor, Origin, Traced, function_fields
from prefixbench.wire.editors.content import read_content, write_content
from prefixbench.wire.requests.parts import chat_tool, function_call, parts_of

THINKING_BLOCKS = ("thinking", "redacted_thinking")


class Piece(NamedTuple):
    """A user message gives one chat message for each tool result in it, and one for each run of other blocks."""

    whole: Json | None  # the client's message; None for the `system` field
    content: Any


class MessagesEditor(Editor):
    def read_messages(self) -> list[Origin]:
        origins = []
        if system := self.body.get("system"):
            origins.append(Origin({"role": "system", "content": read_content(system)}, Piece(None, system)))
        for raw in self.body["messages"]:
            for content in _runs(raw["content"]):
                origins.append(Origin(_read(raw["role"], content), Piece(raw, content)))
        return origins

    def write_messages(self, traced: Traced, body: Json) -> None:
        system: list[Any] = []
        messages: list[Json] = []
        previous_role, previous_whole = "", None
        for message, origin in traced:
            whole, role = origin.raw.whole if origin else None, message["role"]
            content = origin.raw.content if origin and origin.message == message else _write(message, origin)
            follows_result = previous_role == "tool" and (role == "tool" or (role == "user" and whole is None))
            if role in ("system", "developer") and not messages and whole is None:
                system.append(content)
            elif follows_result or (whole is not None and whole is previous_whole):
                messages[-1]["content"] = [*parts_of(messages[-1]["content"]), *parts_of(content)]
            else:
                messages.append({**(whole or {}), "role": "user" if role == "tool" else role, "content": content})
            previous_role, previous_whole = role, whole
        body["messages"] = messages
        if len(system) == 1:
            body["system"] = system[0]
        elif system:
            body["system"] = [part for content in system for part in parts_of(content)]
        elif body.get("system"):
            del body["system"]

    def read_tool(self, raw: Json) -> Json | None:
        return chat_tool(raw["name"], raw.get("description"), raw["input_schema"]) if "input_schema" in raw else None

    def write_tool(self, tool: Json, raw: Json) -> Json:
        return raw | function_fields(tool, "input_schema")

    def side_fields(self, body: Json, wants_json: bool) -> Json:
        if not body.get("output_config"):
            return {}
        return {"output_config": {key: value for key, value in body["output_config"].items() if key != "format"}}


def _is_result(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and content[0]["type"] == "tool_result"


def _runs(content: Any) -> list[Any]:
    if not isinstance(content, list) or not content:
        return [content]
    runs: list[list[Json]] = []
    for block in content:
        if not runs or block["type"] == "tool_result" or _is_result(runs[-1]):
            runs.append([])
        runs[-1].append(block)
    return runs


def _said(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] not in (*THINKING_BLOCKS, "tool_use")]


def _read(role: str, content: Any) -> Message:
    if _is_result(content):
        result = content[0]
        return {"role": "tool", "tool_call_id": result["tool_use_id"], "content": read_content(result.get("content"))}
    blocks = parts_of(content)
    message: Message = {"role": role, "content": read_content(_said(blocks))}
    if thought := "".join(block["thinking"] for block in blocks if block["type"] == "thinking"):
        message["reasoning_content"] = thought
    if uses := [block for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = [function_call(use["id"], use["name"], use.get("input")) for use in uses]
    return message


def _write(message: Message, origin: Origin | None) -> Any:
    raw = origin.raw.content if origin else None
    if message["role"] == "tool":
        result = raw[0] if raw else {"type": "tool_result"}
        content = write_content(message.get("content"), result.get("content"))
        return [{**result, "tool_use_id": message["tool_call_id"], "content": content}]
    if message["role"] != "assistant":
        return write_content(message.get("content"), raw)
    blocks = parts_of(raw)
    thinking = []
    if origin and reasoning_of(origin.message) == reasoning_of(message):
        thinking = [block for block in blocks if block["type"] in THINKING_BLOCKS]
    elif reasoning_of(message):
        thinking = [{"type": "thinking", "thinking": reasoning_of(message), "signature": ""}]
    raw_uses = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    uses = []
    for call in message.get("tool_calls") or ():
        fields = {"id": call["id"], "name": call["function"]["name"]}
        fields["input"] = json.loads(call["function"]["arguments"] or "{}")
        uses.append(raw_uses.get(call["id"], {"type": "tool_use"}) | fields)
    return [*thinking, *parts_of(write_content(message.get("content"), _said(blocks))), *uses]
