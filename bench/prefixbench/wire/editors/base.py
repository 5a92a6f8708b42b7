"""What the editors of the three APIs share: finding the client's own spelling of each message and tool."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from prefixbench.core.messages import Json, Message, same_json, text_of
from prefixbench.core.requests import Request
from prefixbench.core.similarity import mostly_alike
from prefixbench.wire.requests.convert import cache_use
from prefixbench.wire.requests.parts import cache_options

# One token would leave just the prompt in a llama.cpp slot. On a recurrent model, b9222 aborts if that comes again.
LEAST_SIDE_TOKENS = 2
# These shape the reply that the client wants, and would spoil a summary.
REPLY_FIELDS = """max_tokens max_completion_tokens max_output_tokens n_predict min_tokens ignore_eos n stop
stop_sequences response_format output_format grammar json_schema structured_outputs background""".split()


class NotEditableError(ValueError):
    """The request is valid, but a part of its prompt is out of sight."""


@dataclass(frozen=True)
class Origin:
    """A message in chat form, and the pieces of the body that it was read from."""

    message: Message
    raw: Any


Traced = list[tuple[Message, Origin | None]]


class Editor(ABC):
    """Reads one body into `request`. A body of the wrong shape raises one of `MISSHAPEN`."""

    output_limit_field = "max_tokens"

    def __init__(self, body: Json) -> None:
        self.body = body
        self._origins = self.read_messages()
        self._tools = [(self.read_tool(raw), raw) for raw in body.get("tools") or ()]
        messages = [origin.message for origin in self._origins]
        tools = [tool for tool, _ in self._tools if tool]
        limit = body.get("max_completion_tokens") or body.get(self.output_limit_field)
        self.request = Request(
            messages,
            tools,
            max_tokens=limit if isinstance(limit, int) else 1,
            fixed_length=False,
            cache=cache_use(body),
            options=cache_options(body),
        )

    @abstractmethod
    def read_messages(self) -> list[Origin]:
        """Reads the system prompt and the history."""

    @abstractmethod
    def write_messages(self, traced: Traced, body: Json) -> None:
        """Puts the system prompt and the history into `body`."""

    @abstractmethod
    def read_tool(self, raw: Json) -> Json | None:
        """Gives a function in chat form. Any other kind of tool gives None, and stays in its place."""

    @abstractmethod
    def write_tool(self, tool: Json, raw: Json) -> Json:
        """Spells a function. `raw` is the client's function of that name, or empty."""

    @abstractmethod
    def side_fields(self, body: Json, wants_json: bool) -> Json:
        """Gives the fields that only a side request in this API needs."""

    def write(self, request: Request) -> Json:
        """Gives the client's body with the messages, tools and options of `request`."""
        given = self.request
        body = self.body | request.options  # an option that it lacks stays, as the client's cache_salt must
        self.write_messages(self._traced(request.messages), body)
        if not same_json(request.tools, given.tools):
            body["tools"] = self._written_tools(request.tools)
        if given.tools and not request.tools:
            for key in ("tools", "tool_choice", "parallel_tool_calls"):
                body.pop(key, None)
        return body

    def write_side_request(self, request: Request) -> Json:
        """Gives a body for a request of the strategy's own. It is streamed, so that closing it stops the server."""
        body = {key: value for key, value in self.write(request).items() if key not in REPLY_FIELDS}
        if body.get("tool_choice") not in ("none", {"type": "none"}):
            body.pop("tool_choice", None)  # a summary must not be forced to call a tool
        if request.cache != "use":
            body["cache_prompt"] = False
        limit_field = "max_completion_tokens" if "max_completion_tokens" in self.body else self.output_limit_field
        body |= {limit_field: max(LEAST_SIDE_TOKENS, request.max_tokens), "stream": True}
        return body | self.side_fields(body, request.json_reply)

    def _written_tools(self, tools: Sequence[Json]) -> list[Json]:
        by_name = {tool["function"]["name"]: (tool, raw) for tool, raw in self._tools if tool}
        written = []
        for tool in tools:
            given, raw = by_name.get(tool["function"]["name"], (None, {}))
            written.append(raw if same_json(tool, given) else self.write_tool(tool, raw))
        for place, (function, raw) in enumerate(self._tools):
            if function is None:
                written.insert(place, raw)
        return written

    def _traced(self, messages: Sequence[Message]) -> Traced:
        """Pairs each message with the client's message that it is, or that it is a changed copy of."""
        unused: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, origin in enumerate(self._origins):
            unused[_identity(origin.message)].append(place)
        places: list[int | None] = []
        last = -1
        for message in messages:
            equals = unused[_identity(message)]
            if equals:
                last = next((place for place in equals if place > last), equals[0])
                equals.remove(last)
                places.append(last)
            else:
                places.append(None)
        left_over = {place for equals in unused.values() for place in equals}
        traced: Traced = []
        last = -1
        for message, found in zip(messages, places, strict=True):
            if found is None and last + 1 in left_over and _is_edit(self._origins[last + 1].message, message):
                found = last + 1
                left_over.remove(found)
            traced.append((message, None if found is None else self._origins[found]))
            last = last if found is None else found
        return traced


def _identity(message: Message) -> Hashable:
    call_ids = tuple(call["id"] for call in message.get("tool_calls") or ())
    return message["role"], message.get("tool_call_id") or call_ids or text_of(message)


def _is_edit(given: Message, message: Message) -> bool:
    if given["role"] != message["role"]:
        return False
    if message["role"] in ("system", "developer", "tool") or (given.get("tool_calls") and message.get("tool_calls")):
        return True
    before, after = text_of(given), text_of(message)
    if message["role"] == "user" and (before in after or after in before):
        return True
    return mostly_alike(before, after)


def function_fields(tool: Json, schema_field: str) -> Json:
    """Gives the fields of a chat tool as the other two APIs spell them."""
    return {schema_field if key == "parameters" else key: value for key, value in tool["function"].items()}
