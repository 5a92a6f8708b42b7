"""Finds the API and the session of a request body, and converts it. The body is never changed."""

import re
from dataclasses import dataclass, replace

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, CacheUse, Request
from prefixbench.wire.requests.messages import MessagesConverter
from prefixbench.wire.requests.responses import ResponsesConverter
from prefixbench.wire.requests.rules import AS_SENT, Rules

ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
# The most specific come first: the threads of a Codex session share its session_id.
ID_FIELDS = ("conversation_id", "thread_id", "session_id")
# Claude Code's user id is a JSON object with a session_id, or a string that ends in _session_ID.
_SESSION_IN_USER_ID = re.compile(r'(?:_session_|"session_id": ?")([\w-]+)')


@dataclass(frozen=True)
class Converted:
    request: Request
    unread: list[str]  # the type of each piece of the prompt that has no chat form, and so is missing


def to_chat(body: Json, api: Api, rules: Rules = AS_SENT, template: str | None = None) -> Converted:
    """Converts a Responses or Messages body by a server's rules, for a chat template with the text `template`.

    With the default rules, all stays as it was sent. A body of the wrong shape raises ValueError, LookupError,
    TypeError or AttributeError.
    """
    converter = MessagesConverter(rules, template) if api == "messages" else ResponsesConverter(rules, template)
    request = converter.request(body)
    options = {key: value for key, value in request.options.items() if key not in rules.ignored_options}
    return Converted(replace(request, options=options, cache=cache_use(body)), converter.unread)


def cache_use(body: Json) -> CacheUse:
    return "bypass" if body.get("cache_prompt") is False else "use"


def api_of(body: Json) -> Api | None:
    """Tells the API from the body alone. One that would suit both chat and Messages counts as chat."""
    if isinstance(body.get("messages"), list):
        return "messages" if _is_anthropic(body) else "chat"
    return "responses" if _is_responses(body) else None


def _is_responses(body: Json) -> bool:
    given = body.get("input")
    if isinstance(given, str):
        is_embedding = body.keys() & {"encoding_format", "dimensions"} or "embed" in str(body.get("model")).lower()
        return bool(body.keys() & {"model", "instructions"}) and not is_embedding and "output" not in body
    if isinstance(given, list) and given and isinstance(given[0], dict):
        return "role" in given[0] or "type" in given[0]
    return False


def _is_anthropic(body: Json) -> bool:
    tools = body.get("tools")
    if isinstance(tools, list) and tools and isinstance(tools[0], dict):
        if "function" in tools[0]:
            return False
        if "input_schema" in tools[0]:
            return True
    for message in body["messages"]:
        if not isinstance(message, dict) or "tool_calls" in message or message.get("role") == "developer":
            return False
        content = message.get("content")
        if isinstance(content, list) and any(map(_is_anthropic_block, content)):
            return True
    return bool(body.get("system")) or "stop_sequences" in body or "anthropic_version" in body


def _is_anthropic_block(block: object) -> bool:
    return isinstance(block, dict) and (
        block.get("type") in ANTHROPIC_BLOCKS or "source" in block or "signature" in block
    )


def session_in(body: Json) -> str | None:
    """Gives the session that a body or its metadata names, as Codex's and Claude Code's do."""
    for place in (body, body.get("metadata"), body.get("client_metadata")):
        if not isinstance(place, dict):
            continue
        for key in ID_FIELDS:
            if name := _as_name(place.get(key)):
                return name
        if found := _SESSION_IN_USER_ID.search(str(place.get("user_id"))):
            return found[1]
    return None


def session_of_cache_key(body: Json) -> str | None:
    return _as_name(body.get("prompt_cache_key"))


def session_of(body: Json, api: Api) -> str | None:
    """Gives the session of a logged body. In the Responses API, pi names it only in the cache key."""
    return session_in(body) or (session_of_cache_key(body) if api == "responses" else None)


def _as_name(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None
