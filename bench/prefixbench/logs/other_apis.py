"""Logged calls in the Responses and Messages APIs."""

from prefixbench.core.messages import Json, Message, assistant, text_of
from prefixbench.core.requests import Api, Request
from prefixbench.engines.facts import facts_of
from prefixbench.logs.base import Log, checked_depth, clean_tools
from prefixbench.wire.requests.convert import to_chat
from prefixbench.wire.requests.messages import MessagesConverter
from prefixbench.wire.requests.parts import CACHE_OPTIONS
from prefixbench.wire.requests.responses import ResponsesConverter, items_of

# A replay sends the body again, and any other field may hold a credential or a slot.
BODY_FIELDS = {
    *CACHE_OPTIONS,
    *"""model stream temperature top_p top_k tools cache_prompt messages system max_tokens stop_sequences
    thinking output_config input instructions max_output_tokens reasoning text include store truncation
    prompt_cache_key previous_response_id conversation prompt""".split(),
}
FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


def kept_body(body: Json, log: Log) -> Json:
    """Gives a body that can be sent again, whose parts are shared with the other requests of the log.

    Where it continues a response that the log holds, the earlier items are written out.
    """
    kept: Json = {}
    for key, value in body.items():
        if key in ("input", "messages") and isinstance(value, list):
            kept[key] = [log.shared(item, checked_depth) for item in value]
        elif key == "tools" and value:  # a remote tool carries the credentials with which a server would call it
            kept[key] = log.shared([tool for tool in value if tool.get("type") != "mcp"], checked_depth)
        elif key in BODY_FIELDS:
            kept[key] = log.shared(value, checked_depth)
    if kept.get("previous_response_id") in log.stored_responses:
        kept["input"] = log.stored_responses[kept.pop("previous_response_id")] + items_of(kept)
    return kept


def chat_request(body: Json, api: Api, server: str | None, log: Log) -> Request:
    converted = to_chat(body, api, facts_of(server).api_rules, log.template)
    log.note_unread(converted.unread)
    if server is None:
        log.counts[
            "The log names no server, so a request is read as it was sent; --server converts it as one does"
        ] += 1
    request = converted.request
    messages = tuple(map(log.message, request.messages))
    if not messages:
        raise ValueError("it has no messages")
    return Request(messages, log.shared(request.tools, clean_tools), cache=request.cache, options=request.options)


def store_response(body: Json, response: Json, written: Message, log: Log) -> None:
    """Remembers the items that a later `previous_response_id` stands for."""
    if response.get("id") and body.get("store") is not False and not body.get("previous_response_id"):
        log.stored_responses[response["id"]] = items_of(body) + (response.get("output") or _as_items(written))


def _as_items(message: Message) -> list[Json]:
    items: list[Json] = []
    if thought := message.get("reasoning_content"):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
    if text := text_of(message):
        items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
    for call in message.get("tool_calls") or ():
        items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return items


def chat_choice(response: Json) -> Json:
    """Gives the message and the finish reason of a response in any of the three APIs."""
    if isinstance(response.get("output"), list):
        written = ResponsesConverter().messages(response["output"])
        message = written[0] if written else assistant()
        if response.get("status") == "incomplete":
            return {"message": message, "finish_reason": "length"}
        return {"message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if isinstance(response.get("content"), list):
        reason = response.get("stop_reason") or ""
        message = MessagesConverter().assistant(response["content"])
        return {"message": message, "finish_reason": FINISH_REASONS.get(reason, reason or None)}
    choices: list[Json] = response.get("choices") or [{}]
    return choices[0]
