"""What each server does to a request before its chat template sees it."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from prefixbench.core.messages import Json, Message
from prefixbench.core.requests import Request

# An image, or another part that is not text, is rendered as this mark with a checksum of the part.
ATTACHMENT_MARK = re.compile(r"<\|attachment_[0-9a-f]{8}\|>")


@dataclass(frozen=True)
class Dialect:
    """What a server does to a request before its template sees it, and how it loads the tokenizer."""

    parses_arguments: bool = True
    part_separator: str = "\n"
    reads_reasoning_key: bool = True  # `reasoning` counts as `reasoning_content`
    rebuilds_tools: bool = True  # as name, description and parameters, in this order
    missing_description: str | None = None
    obeys_tool_choice: bool = False  # "none" takes the tools out of the prompt, and a name keeps only that one
    uses_transformers: bool = False  # which may build another tokenizer than tokenizer.json describes

    def message(self, given: Message) -> Json:
        """Gives the message as the template sees it."""
        content = given.get("content") or ""
        if not isinstance(content, str):
            content = self.part_separator.join(map(_part_text, content))
        message: Json = {**given, "content": content}
        if (reasoning := message.pop("reasoning", None)) and self.reads_reasoning_key:
            message["reasoning_content"] = reasoning
        if self.parses_arguments and message.get("tool_calls"):
            message["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in message["tool_calls"]]
        return message

    def tools(self, request: Request) -> list[Json]:
        offered: Sequence[Json] = request.tools
        choice = request.options.get("tool_choice") if self.obeys_tool_choice else None
        if choice == "none":
            offered = []
        elif isinstance(choice, dict) and isinstance(choice.get("function"), dict):
            offered = [tool for tool in offered if tool["function"]["name"] == choice["function"].get("name")]
        return list(map(self.tool, offered))

    def tool(self, tool: Json) -> Json:
        function = tool["function"]
        if self.rebuilds_tools:
            description = function.get("description", self.missing_description)
            function = {"name": function["name"], "description": description, "parameters": function.get("parameters")}
        return {"type": "function", "function": function}


def _part_text(part: Json) -> str:
    if "text" in part:
        return str(part["text"])
    shown = {key: value for key, value in part.items() if key != "cache_control"}
    return f"<|attachment_{zlib.crc32(json.dumps(shown, sort_keys=True).encode()):08x}|>"


def _parsed(function: Json) -> Json:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except ValueError:
        return function
