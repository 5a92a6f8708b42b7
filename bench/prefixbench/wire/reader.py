"""What the readers of the three APIs share. Each turns a server's answer into a Reply in chat form."""

import json
from abc import ABC, abstractmethod
from typing import Any

from prefixbench.core.messages import Json, ToolCall
from prefixbench.core.requests import Reply


class Reader(ABC):
    """Reads one reply, from the events of a stream or from one JSON object.

    JSON of the wrong shape raises one of `MISSHAPEN`.
    """

    event_name: str  # for messages

    def __init__(self) -> None:
        self.reply = Reply()
        self.ended = False  # the event that closes a stream has come
        self.bad_counts: list[str] = []  # what is wrong with each count that could not be read
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: dict[object, ToolCall] = {}

    @abstractmethod
    def read_event(self, event: Json) -> bool:
        """Takes in one event of a stream, and tells whether it shows a generated token."""

    @abstractmethod
    def read_whole(self, answer: Json) -> None:
        """Takes in a reply that was not streamed."""

    def add_to_call(self, key: object, call_id: object, name: object, arguments: object) -> None:
        """Starts or continues the tool call that `key` stands for."""
        call = self.calls.setdefault(key, {"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call["id"] = str(call_id or call["id"])
        call["function"]["name"] += as_text(name)
        call["function"]["arguments"] += as_text(arguments)

    def finish(self) -> Reply:
        """Puts the pieces together."""
        message = self.reply.message
        message["content"] = "".join(self.content)
        if any(self.reasoning):
            message["reasoning_content"] = "".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = list(self.calls.values())
        return self.reply


MISSHAPEN = (ValueError, LookupError, AttributeError, TypeError, RecursionError)


def as_text(value: object) -> str:
    """Reads a string, or a list of strings and text parts. None is empty."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, list):
        return "".join(as_text(part["text"] if isinstance(part, dict) else part) for part in value)
    raise TypeError("not text")


def error_text(body: Any) -> str:
    """Finds the message in an error object, and puts it on one line."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).split())
