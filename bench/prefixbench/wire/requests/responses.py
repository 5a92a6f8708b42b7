"""OpenAI's Responses API, in chat form."""

from typing import Any

from prefixbench.core.messages import Json, Message, as_message, text_of
from prefixbench.core.requests import Request
from prefixbench.wire.requests.parts import (
    cache_options,
    chat_tool,
    content_of,
    function_call,
    image_part,
    named_choice,
    parts_of,
    text_part,
    with_thinking,
)
from prefixbench.wire.requests.rules import AS_SENT, Developer, Rules, is_strict, names_developer

# The servers put these words into the prompt, so they must be the same here.
DEVELOPER_LABEL = "Developer instructions:"
GRAMMAR_LINE = "The payload must conform to this {syntax} grammar:\n{definition}"
CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def items_of(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


class ResponsesConverter:
    """Converts as one server does. `unread` collects the types of the items and parts that have no chat form."""

    def __init__(self, rules: Rules = AS_SENT, template: str | None = None) -> None:
        self._rules, self._reasoning_key = rules.responses, rules.reasoning_key
        self._strict, self._names_developer = is_strict(template, rules), names_developer(template)
        self.unread: list[str] = []

    def request(self, body: Json) -> Request:
        # These name text that only the server holds.
        self.unread += [key for key in ("previous_response_id", "conversation", "prompt") if body.get(key)]
        messages = self.messages(items_of(body))
        if body.get("instructions"):
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        tools = [each for tool in body.get("tools") or () for each in self._tools(tool)]
        return Request(self._with_system_placed(messages), tools, options=self._options(body))

    def messages(self, items: list[Json]) -> list[Message]:
        """Converts items. Neighbouring reasoning, text and calls make one assistant message."""
        messages: list[Message] = []
        for message in filter(None, map(self.message, items)):
            if messages and self._belong_together(messages[-1], message):
                self._merge(messages[-1], message)
            else:
                messages.append(message)
        return messages

    def message(self, item: Json) -> Message | None:
        kind = item.get("type") or "message"
        if kind == "message":
            role, parts = item["role"].lower(), self._parts(item["content"])
            if role == "assistant" and self._rules.first_reply_part_only:
                parts = parts[:1]
            return {"role": role, "content": content_of(parts)}
        if kind == "reasoning":
            thought = self._reasoning(item)
            return as_message({"role": "assistant", "content": "", self._reasoning_key: thought}) if thought else None
        if kind.endswith("_output"):
            output = item["output"] if "output" in item else [text_part(item.get("tools", ""))]
            content = content_of(self._parts(output), self._rules.result_separator)
            return {"role": "tool", "tool_call_id": str(item["call_id"]), "content": content}
        if kind.endswith("_call") and item.get("call_id"):
            # A custom tool takes free text, but servers want arguments in JSON.
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments", item.get("action"))
            name = self._name(item.get("namespace"), item.get("name") or kind.removesuffix("_call"))
            return {"role": "assistant", "content": "", "tool_calls": [function_call(item["call_id"], name, arguments)]}
        self.unread.append(kind)
        return None

    def _parts(self, content: Any) -> list[Json]:
        parts = []
        for part in parts_of(content):
            if "text" in part or "refusal" in part:
                parts.append(text_part(part.get("text", part.get("refusal"))))
            elif image := part.get("image_url"):
                parts.append(image_part(image if isinstance(image, str) else image["url"]))
            else:
                self.unread.append(str(part.get("type")))
        return parts

    def _reasoning(self, item: Json) -> str:
        for source in self._rules.reasoning_sources:
            if texts := [part["text"] for part in parts_of(item.get(source)) if part.get("text")]:
                return str(texts[0]) if self._rules.first_reasoning_part_only else "\n".join(texts)
        return ""

    def _belong_together(self, first: Message, second: Message) -> bool:
        if first["role"] != "assistant" or second["role"] != "assistant":
            return False
        repeats = any(first.get(key) and second.get(key) for key in ("content", self._reasoning_key))
        return self._rules.joins_replies or not repeats

    def _merge(self, message: Message, more: Message) -> None:
        message["content"] = content_of(parts_of(message["content"]) + parts_of(more["content"]))
        if thought := more.get(self._reasoning_key):
            earlier = message.get(self._reasoning_key)
            message[self._reasoning_key] = f"{earlier}\n{thought}" if earlier else thought
        if "tool_calls" in more:
            message.setdefault("tool_calls", []).extend(more["tool_calls"])

    def _with_system_placed(self, messages: list[Message]) -> list[Message]:
        rule = self._rules.developer
        developers = [message for message in messages if message["role"] == "developer"]
        if rule is Developer.KEPT or (rule is Developer.SYSTEM_AT_TOP and self._names_developer):
            return messages
        for message in developers:
            message["role"] = "system"
            if rule is Developer.LABELLED_SYSTEM:
                message["content"] = _labelled(parts_of(message["content"]))
        system = [message for message in messages if message["role"] == "system"]
        if rule is Developer.SYSTEM_AT_TOP and developers:
            texts = [text_of(message) for message in system]
        elif rule is Developer.LABELLED_SYSTEM and self._strict and system:
            texts = [part.get("text", "") for message in system for part in parts_of(message["content"])]
        else:
            return messages
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]

    def _name(self, namespace: str | None, name: str) -> str:
        return f"{namespace}__{name}" if namespace and self._rules.flattens_namespaces else name

    def _tools(self, tool: Json, namespace: str | None = None) -> list[Json]:
        """Gives the functions that a tool stands for. A built-in tool, such as web search, has none."""
        kind, description = tool.get("type", "function"), tool.get("description")
        if kind == "function":
            name = self._name(namespace, tool["name"])
            return [chat_tool(name, description, tool.get("parameters"), tool.get("strict"))]
        if kind == "custom" and self._rules.keeps_custom_tools:
            grammar = tool.get("format") or {}
            if self._rules.describes_grammar and grammar.get("type") == "grammar":
                line = GRAMMAR_LINE.format(syntax=grammar.get("syntax") or "lark", definition=grammar["definition"])
                description = f"{description}\n\n{line}" if description else line
            return [chat_tool(self._name(namespace, tool["name"]), description, CUSTOM_TOOL_PARAMETERS)]
        if kind == "namespace" and self._rules.flattens_namespaces:
            return [each for member in tool["tools"] for each in self._tools(member, tool["name"])]
        return []

    def _options(self, body: Json) -> Json:
        options = cache_options(body)
        choice = options.get("tool_choice")
        if isinstance(choice, dict):
            options["tool_choice"] = named_choice(choice["name"]) if "name" in choice else choice.get("mode", "auto")
        if effort := (body.get("reasoning") or {}).get("effort"):
            options["reasoning_effort"] = effort
            if self._rules.effort_switches_thinking:
                options = with_thinking(options, effort != "none")
        shape = dict((body.get("text") or {}).get("format") or {})
        kind = shape.pop("type", "text")
        if kind != "text":
            options["response_format"] = {"type": kind} | ({"json_schema": shape} if shape else {})
        return options


def _labelled(parts: list[Json]) -> str | list[Json]:
    if parts and parts[0]["type"] == "text":
        return content_of([text_part(f"{DEVELOPER_LABEL}\n{parts[0]['text']}"), *parts[1:]])
    return content_of([text_part(DEVELOPER_LABEL), *parts])
