"""Edits a request of the Chat Completions API."""

from prefixbench.core.messages import REASONING_KEYS, Json, Message, as_message
from prefixbench.wire.editors.base import Editor, NotEditableError, Origin, Traced
from prefixbench.wire.editors.content import read_content, write_content
from prefixbench.wire.requests.parts import function_call


class ChatEditor(Editor):
    def read_messages(self) -> list[Origin]:
        if self.body.get("n") not in (None, 1):
            raise NotEditableError("it asks for several replies")
        if self.body.get("functions"):
            raise NotEditableError("it uses `functions` in place of `tools`")
        return [Origin(_read(raw), raw) for raw in self.body["messages"]]

    def write_messages(self, traced: Traced, body: Json) -> None:
        body["messages"] = [_write(message, origin) if origin else message for message, origin in traced]

    def read_tool(self, raw: Json) -> Json | None:
        return {"type": "function", "function": raw["function"]} if "function" in raw else None

    def write_tool(self, tool: Json, raw: Json) -> Json:
        return raw | tool

    def side_fields(self, body: Json, wants_json: bool) -> Json:
        fields: Json = {"stream_options": {"include_usage": True}}
        if wants_json:
            fields["response_format"] = {"type": "json_object"}
        return fields


def _read(raw: Json) -> Message:
    message: Json = {"role": raw["role"], "content": read_content(raw.get("content"))}
    message |= {key: raw[key] for key in ("name", "tool_call_id", *REASONING_KEYS) if raw.get(key)}
    if calls := raw.get("tool_calls"):
        message["tool_calls"] = [
            function_call(call.get("id", ""), call["function"]["name"], call["function"].get("arguments"))
            for call in calls
        ]
    return as_message(message)


def _write(message: Message, origin: Origin) -> Json:
    """Changes only those fields of the client's message that the strategy changed."""
    given: Json = dict(origin.message)
    written = {key: value for key, value in origin.raw.items() if key in message or key not in given}
    for key, value in message.items():
        if value == given.get(key):
            continue
        written[key] = write_content(value, origin.raw.get(key)) if key == "content" else value
    calls, raw_calls = written.get("tool_calls") or [], origin.raw.get("tool_calls") or []
    if calls is not raw_calls and calls and len(calls) == len(raw_calls):
        by_id = {raw.get("id"): raw for raw in raw_calls}
        written["tool_calls"] = [by_id.get(call["id"], raw) | call for call, raw in zip(calls, raw_calls, strict=True)]
    return written
