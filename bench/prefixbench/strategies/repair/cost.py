"""Weighs a repaired request against the client's own. Sizes are in characters, which cost nothing to count."""

from prefixbench.core.differences import attachments_of
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Message, functions_of, reasoning_of, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host
from prefixbench.strategies.repair.extension import Held

FRAME_CHARS = 20  # what a template puts around a message
TOOL_CHARS = 200  # a small schema, without the tool's description
ATTACHMENT_TOKENS = 1500
ESTIMATE_MARGIN = 1.25


def _message_chars(message: Message) -> int:
    chars = FRAME_CHARS + len(text_of(message)) + len(reasoning_of(message))
    for function in functions_of(message):
        chars += len(function["arguments"])
    return chars + ATTACHMENT_TOKENS * len(attachments_of(message))


def _tools_chars(request: Request) -> int:
    return sum(TOOL_CHARS + len(tool["function"].get("description") or "") for tool in request.tools)


def _size_chars(request: Request) -> int:
    return _tools_chars(request) + sum(map(_message_chars, request.messages))


def _as_text(message: Message) -> str:
    """Writes what a template may render of a message, in the usual order."""
    calls = [call["function"]["arguments"] + str(call.get("id")) for call in message.get("tool_calls") or ()]
    pieces = [message.get("tool_call_id") or "", reasoning_of(message), text_of(message), *calls]
    return "".join([*pieces, *map(str, attachments_of(message))])


def uncached_chars(held: Held, request: Request) -> int:
    """Estimates how much of the request the server must compute, if it holds this prompt and its reply."""
    if held.sent.tools is not request.tools:
        return _size_chars(request)
    cached = [*held.sent.messages, held.reply.message] if held.reply else held.sent.messages
    whole_messages = partial_chars = 0
    for old, new in zip(cached, request.messages, strict=False):
        if old["role"] != new["role"]:
            break
        if old is not new and _as_text(old) != _as_text(new):
            partial_chars = min(_message_chars(new), FRAME_CHARS + common_prefix(_as_text(old), _as_text(new)))
            break
        whole_messages += 1
    tools_chars = 0 if whole_messages else _tools_chars(request)  # most templates put them behind the system prompt
    return tools_chars + sum(map(_message_chars, request.messages[whole_messages:])) - partial_chars


def fits_context(repaired: Request, given: Request, base: Held, host: Host) -> bool:
    """Tells whether the repaired request leaves room for its reply, or at least is no longer than the client's."""
    if base.reply and base.reply.prompt_tokens:
        counted_tokens, uncounted = base.reply.prompt_tokens, Request(repaired.messages[len(base.sent.messages) :])
    else:
        counted_tokens, uncounted = 0, repaired
    attachments = sum(len(attachments_of(message)) for message in uncounted.messages)
    tokens = counted_tokens + ESTIMATE_MARGIN * request_tokens(uncounted) + ATTACHMENT_TOKENS * attachments
    # An output limit as large as the context only means that there is none.
    asked_tokens = given.max_tokens if given.max_tokens < host.context_tokens else 0
    has_room = tokens + max(asked_tokens, host.reply_tokens) <= host.context_tokens
    return has_room or _size_chars(repaired) <= _size_chars(given)
