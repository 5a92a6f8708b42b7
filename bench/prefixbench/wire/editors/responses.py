"""Edits a request of OpenAI's Responses API."""

import zlib

from prefixbench.core.messages import Json, Message, ToolCall, reasoning_of, text_of
from prefixbench.wire.editors.base import Editor, NotEditableError, Origin, Traced, function_fields
from prefixbench.wire.editors.content import read_content, write_content
from prefixbench.wire.requests.parts import chat_tool, parts_of
from prefixbench.wire.requests.responses import ResponsesConverter, items_of


class ResponsesEditor(Editor):
    """The origin of a message is a list of items. That of `instructions` is empty."""

    output_limit_field = "max_output_tokens"

    def read_messages(self) -> list[Origin]:
        for key in ("previous_response_id", "conversation", "prompt"):
            if self.body.get(key):
                raise NotEditableError(f"its `{key}` names text that only the server holds")
        groups: list[list[Json]] = []
        for item in items_of(self.body):
            if not (groups and _is_models(item) and _is_models(groups[-1][0])):
                groups.append([])
            groups[-1].append(item)
        origins = [Origin(_read(items), items) for items in groups]
        if self.body.get("instructions"):
            origins.insert(0, Origin({"role": "system", "content": self.body["instructions"]}, []))
        return origins

    def write_messages(self, traced: Traced, body: Json) -> None:
        first, first_origin = traced[0]
        if first["role"] == "system" and not (first_origin and first_origin.raw):
            body["instructions"], traced = text_of(first), traced[1:]
        elif body.get("instructions"):
            del body["instructions"]
        body["input"] = [item for message, origin in traced for item in _write(message, origin)]

    def read_tool(self, raw: Json) -> Json | None:
        if raw.get("type", "function") != "function":
            return None
        return chat_tool(raw["name"], raw.get("description"), raw.get("parameters"))

    def write_tool(self, tool: Json, raw: Json) -> Json:
        return (raw or {"type": "function", "strict": False}) | function_fields(tool, "parameters")

    def side_fields(self, body: Json, wants_json: bool) -> Json:
        fields: Json = {"store": False}
        if wants_json or body.get("text"):
            fields["text"] = {**(body.get("text") or {}), "format": {"type": "json_object" if wants_json else "text"}}
        return fields


def _kind(item: Json) -> str:
    return item.get("type") or "message"


def _is_models(item: Json) -> bool:
    return item.get("role") == "assistant" or _kind(item) == "reasoning" or _kind(item).endswith("_call")


def _is_call(item: Json) -> bool:
    return _kind(item).endswith("_call") and bool(item.get("call_id"))


def _said(items: list[Json]) -> list[Json]:
    return [part for item in items if _kind(item) == "message" for part in parts_of(item["content"])]


def _read(items: list[Json]) -> Message:
    first = items[0]
    if _is_models(first):
        unsaid = ResponsesConverter().messages([item for item in items if _kind(item) != "message"])
        message: Message = unsaid[0] if unsaid else {"role": "assistant"}
        message["content"] = read_content(_said(items))
        return message
    if _kind(first) == "message":
        return {"role": first["role"], "content": read_content(first["content"])}
    if _kind(first).endswith("_output"):
        output = first.get("output")
        content = read_content(output) if _kind(first) in ("function_call_output", "custom_tool_call_output") else ""
        return {"role": "tool", "tool_call_id": first["call_id"], "content": content}
    raise NotEditableError(f"its `{_kind(first)[:40]}` item stands for text that only the server can read")


def _write(message: Message, origin: Origin | None) -> list[Json]:
    items: list[Json] = origin.raw if origin else []
    if origin and items and origin.message == message:
        return items
    if message["role"] == "assistant":
        return _write_reply(message, origin.message if origin else {"role": "assistant"}, items)
    if message["role"] == "tool":
        raw = items[0] if items else {"type": "function_call_output"}
        output = write_content(message.get("content"), raw.get("output"), "input_text")
        return [{**raw, "call_id": message["tool_call_id"], "output": output}]
    raw = items[0] if items else {"type": "message", "role": message["role"]}
    return [{**raw, "content": write_content(message.get("content"), raw.get("content"), "input_text")}]


def _write_reply(message: Message, given: Message, items: list[Json]) -> list[Json]:
    kept = [item for item in items if not _is_call(item)]
    thought = reasoning_of(message)
    if thought != reasoning_of(given):
        kept = [item for item in kept if _kind(item) != "reasoning"]
        if thought:
            content = [{"type": "reasoning_text", "text": thought}]
            kept.insert(0, {"type": "reasoning", "id": _new_id("rs", thought), "summary": [], "content": content})
    if message.get("content") != given.get("content"):
        new = {"type": "message", "id": _new_id("msg", text_of(message)), "role": "assistant", "status": "completed"}
        raw = next((item for item in kept if _kind(item) == "message"), new)
        kept = [item for item in kept if _kind(item) != "message"]
        if parts := parts_of(write_content(message.get("content"), _said(items), "output_text")):
            kept.append({**raw, "content": [{"annotations": [], **part} for part in parts]})
    raw_calls = list(zip(given.get("tool_calls") or (), filter(_is_call, items), strict=True))
    return kept + [_write_call(call, raw_calls) for call in message.get("tool_calls") or ()]


def _write_call(call: ToolCall, raw_calls: list[tuple[ToolCall, Json]]) -> Json:
    for given, raw in raw_calls:
        if given == call:
            return raw
    for given, raw in raw_calls:
        if given["function"] == call["function"]:
            return raw | {"call_id": call["id"]}
        if given["id"] == call["id"] and "arguments" in raw:
            return raw | {"arguments": call["function"]["arguments"]}
    return {"type": "function_call", "call_id": call["id"], **call["function"]}


def _new_id(prefix: str, text: str) -> str:
    """vLLM wants an id on each item that the model wrote."""
    return f"{prefix}_{zlib.crc32(text.encode(errors='replace')):08x}"
