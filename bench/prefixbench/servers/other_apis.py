"""Sends a logged request in the API in which its client wrote it."""

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Original, Request
from prefixbench.engines.facts import Facts

# What a replay adds to a request, and cannot do without.
CONTROL_FIELDS = {
    "cache_salt": "keep arms apart",
    "id_slot": "pin a slot",
    "cache_prompt": "bypass the cache",
    "ignore_eos": "fix the length of a reply",
    "tool_choice": "turn tool calls off",
}
LENGTH_FIELDS: dict[Api, str] = {"responses": "max_output_tokens", "messages": "max_tokens"}
STORED_ELSEWHERE = ("previous_response_id", "conversation", "prompt")
UNWANTED_FIELDS = ("top_p", "top_k", "stop_sequences", "truncation")  # a replay is greedy, whole and of a fixed length


def _controls(request: Request, chat_body: Json) -> list[str]:
    """Names the control fields that the replay has set, and that were not in the log."""
    return [name for name in CONTROL_FIELDS if chat_body.get(name) not in (None, request.options.get(name))]


def obstacle(original: Original, request: Request, chat_body: Json, facts: Facts) -> str | None:
    """Says why the server cannot be sent the original, or gives None if it can."""
    if original.api not in facts.other_apis:
        return "this server is not known to have that API"
    if any(original.body.get(name) for name in STORED_ELSEWHERE):
        return "they refer to text that another server has stored"
    for name in _controls(request, chat_body):
        if name not in facts.other_apis[original.api]:
            return f"in that API this server has no way to {CONTROL_FIELDS[name]}"
    return None


def original_body(original: Original, request: Request, chat_body: Json) -> Json:
    """Gives the client's own body, with the model, length and control fields of its chat form."""
    body = {name: value for name, value in original.body.items() if name not in UNWANTED_FIELDS}
    for name in ("model", "stream", "temperature", "verbose", "timings_per_token", *_controls(request, chat_body)):
        if name in chat_body:
            body[name] = chat_body[name]
    body[LENGTH_FIELDS[original.api]] = chat_body.get("max_tokens") or request.max_tokens
    if original.api == "responses":
        body["store"] = False
    return body
