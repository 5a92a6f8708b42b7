"""Anthropic's Messages API, in chat form."""

import json
import re
from typing import Any

from prefixbench.core.messages import Json, Message, ToolCall
from prefixbench.core.requests import Request
from prefixbench.wire.requests.parts import (
    cache_options,
    chat_tool,
    content_of,
    function_call,
    image_part,
    inline_image_part,
    named_choice,
    parts_of,
    text_part,
    with_thinking,
)
from prefixbench.wire.requests.rules import AS_SENT, Billing, LateSystem, ResultOrder, Rules, is_strict

BILLING_HEADER = "x-anthropic-billing-header"
TOOL_CHANGES = ("tool_addition", "tool_removal")
NOT_CONTENT = ("thinking", "redacted_thinking", "tool_use", "tool_result", *TOOL_CHANGES)
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesConverter:
    """Converts as one server does. `unread` collects the types of the blocks that have no chat form."""

    def __init__(self, rules: Rules = AS_SENT, template: str | None = None) -> None:
        self._rules, self._reasoning_key = rules.messages, rules.reasoning_key
        self._late_system = rules.messages.late_system if is_strict(template, rules) else LateSystem.IN_PLACE
        self.unread: list[str] = []

    def request(self, body: Json) -> Request:
        system = self._system_texts(body.get("system"))
        if isinstance(body.get("system"), str) and self._rules.billing is Billing.DROPPED:
            system = [body["system"]]  # only a block of its own is dropped
        messages: list[Message] = []
        for raw in self._uncleared(body["messages"]):
            role = raw["role"].lower()
            if role == "assistant":
                messages.append(self.assistant(raw["content"]))
            elif role == "user":
                messages += self.user(raw["content"])
            elif role == "system":
                self._place_system(self._system_texts(raw["content"]), system, messages)
            else:
                raise ValueError("a message has none of the roles system, user, assistant")
        if system:
            messages.insert(0, {"role": "system", "content": self._rules.system_separator.join(system)})
        return Request(messages, self._tools(body), options=self._options(body))

    def assistant(self, content: Any) -> Message:
        blocks = parts_of(content)
        message: Message = {"role": "assistant", "content": content_of(self._parts(blocks))}
        if thoughts := [block["thinking"] for block in blocks if block.get("thinking")]:
            message[self._reasoning_key] = self._rules.thinking_separator.join(thoughts)
        if calls := [self._call(block) for block in blocks if block["type"] == "tool_use"]:
            message["tool_calls"] = calls
        return message

    def user(self, content: Any) -> list[Message]:
        """Gives a tool message for each result, and user messages for the rest."""
        blocks = parts_of(content)
        if not blocks:
            return [{"role": "user", "content": ""}]
        results = [block for block in blocks if block["type"] == "tool_result"]
        others = [block for block in blocks if block["type"] != "tool_result"]
        if self._rules.result_order is ResultOrder.RESULTS_FIRST:
            blocks = results + others
        elif self._rules.result_order is ResultOrder.TEXT_FIRST:
            blocks = others + results
        messages: list[Message] = []
        waiting: list[Json] = []
        for block in blocks:
            if block["type"] == "tool_result":
                messages += _user_message(self._parts(waiting)) + self._result(block)
                waiting = []
            else:
                waiting.append(block)
        return messages + _user_message(self._parts(waiting))

    def _parts(self, blocks: list[Json]) -> list[Json]:
        parts = []
        for block in blocks:
            kind, source = block["type"], block.get("source")
            if kind == "text":
                parts += parts_of(block["text"])
            elif kind == "image" and source and "data" in source:
                parts.append(inline_image_part(source.get("media_type"), source["data"]))
            elif kind == "image" and source and "url" in source:
                parts.append(image_part(source["url"]))
            elif kind == "tool_reference":
                parts.append(text_part(block.get("tool_name") or block["name"]))
            elif kind not in NOT_CONTENT:
                self.unread.append(str(kind))
        return parts

    def _call(self, block: Json) -> ToolCall:
        separators = (",", ":") if self._rules.compact_arguments else None
        arguments = json.dumps(
            block.get("input") or {}, separators=separators, ensure_ascii=self._rules.ascii_arguments
        )
        return function_call(block["id"], block["name"], arguments)

    def _result(self, block: Json) -> list[Message]:
        parts, images = self._parts(parts_of(block.get("content"))), []
        if self._rules.result_images_apart:
            images = [part for part in parts if part["type"] != "text"]
            parts = [part for part in parts if part["type"] == "text"]
        content = content_of(parts, self._rules.result_separator)
        return [{"role": "tool", "tool_call_id": str(block["tool_use_id"]), "content": content}, *_user_message(images)]

    def _system_texts(self, content: Any) -> list[str]:
        texts = [part["text"] for part in self._parts(parts_of(content)) if part["type"] == "text"]
        if self._rules.billing is Billing.DROPPED:
            return [text for text in texts if not text.startswith(BILLING_HEADER)]
        if self._rules.billing is Billing.MADE_CONSTANT:
            return [_with_constant_hash(text) for text in texts]
        return texts

    def _place_system(self, texts: list[str], system: list[str], messages: list[Message]) -> None:
        """Puts the texts of an inline system message where the server does."""
        if not texts:
            return
        if self._late_system is LateSystem.IN_PLACE:
            separator = "" if self._rules.billing is Billing.DROPPED else None
            messages.append({"role": "system", "content": content_of(list(map(text_part, texts)), separator)})
        elif self._late_system is LateSystem.TOP:
            system += texts
        elif not messages:
            system += [text.strip() for text in texts]
        else:
            _attach("<system>" + "\n".join(text.strip() for text in texts) + "</system>", messages)

    def _uncleared(self, raw_messages: list[Json]) -> list[Json]:
        if not self._rules.obeys_clear_at:
            return raw_messages
        last_user = max((place for place, raw in enumerate(raw_messages) if raw["role"] == "user"), default=0)
        earlier = [raw for raw in raw_messages[:last_user] if raw.get("clear_at") != "next_user_message"]
        return earlier + raw_messages[last_user:]

    def _tools(self, body: Json) -> list[Json]:
        tools = list(body.get("tools") or ())
        if self._rules.obeys_tool_changes:
            tools = _changed_tools(tools, body["messages"])
        return [
            chat_tool(tool["name"], tool.get("description"), tool.get("input_schema"), tool.get("strict"))
            for tool in tools
            if "input_schema" in tool or self._rules.keeps_server_tools
        ]

    def _options(self, body: Json) -> Json:
        options = cache_options(body, ["chat_template_kwargs", "cache_salt"])
        if choice := body.get("tool_choice"):
            options["tool_choice"] = TOOL_CHOICES.get(choice["type"]) or named_choice(choice["name"])
            if choice.get("disable_parallel_tool_use"):
                options["parallel_tool_calls"] = False
        if thinking := body.get("thinking"):
            enabled = thinking["type"] != "disabled"
            if self._rules.switches_thinking:
                options = with_thinking(options, enabled)
            if not enabled and self._rules.effort_without_thinking:
                options["reasoning_effort"] = self._rules.effort_without_thinking
        output = body.get("output_config") or {}
        if output.get("effort"):
            options["reasoning_effort"] = output["effort"]
        if schema := (output.get("format") or {}).get("schema"):
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "response", "schema": schema}}
        return options


def _user_message(parts: list[Json]) -> list[Message]:
    return [{"role": "user", "content": content_of(parts)}] if parts else []


def _with_constant_hash(text: str) -> str:
    return re.sub("cch=.{5};", "cch=fffff;", text, count=1) if text.startswith(BILLING_HEADER) else text


def _attach(note: str, messages: list[Message]) -> None:
    """Adds a note to the last message, or after it if the model wrote that one."""
    last = messages[-1]
    if last["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(last["content"], list):
        last["content"] = [*last["content"], text_part(note)]
    else:
        last["content"] = f"{last['content']}\n\n{note}" if last["content"] else note


def _changed_tools(tools: list[Json], raw_messages: list[Json]) -> list[Json]:
    """Applies the blocks that add or remove a tool in the middle of a conversation."""
    changes = [block for raw in raw_messages for block in parts_of(raw["content"]) if block["type"] in TOOL_CHANGES]
    by_name, removed = {tool["name"]: tool for tool in tools}, set()
    for block in changes:
        tool = block["tool"].get("definition") or by_name[block["tool"]["name"]]
        by_name[tool["name"]] = tool
        if block["type"] == "tool_removal":
            removed.add(tool["name"])
        else:
            removed.discard(tool["name"])
    return [tool for name, tool in by_name.items() if name not in removed]
