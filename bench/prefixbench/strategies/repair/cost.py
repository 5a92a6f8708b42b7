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


def size_chars(request: Request) -> int:
    return _tools_chars(request) + sum(map(_message_chars, request.messages))


def _as_text(message: Message) -> str:
    """Writes what a template may render of a message, in the usual order."""
    calls = [call["function"]["arguments"] + str(call.get("id")) for call in message.get("tool_calls") or ()]
    pieces = [message.get("tool_call_id") or "", reasoning_of(message), text_of(message), *calls]
    return "".join([*pieces, *map(str, attachments_of(message))])


def shared_chars(held: Held, request: Request) -> int:
    """Estimates how much of the request is cached. Most templates put the tools behind the system prompt."""
    if held.sent.tools is not request.tools:
        return 0
    cached = [*held.sent.messages, held.reply.message] if held.reply else held.sent.messages
    chars = 0
    for index, (old, new) in enumerate(zip(cached, request.messages, strict=False)):
        if old["role"] != new["role"]:
            break
        if old is not new and _as_text(old) != _as_text(new):
            return chars + min(_message_chars(new), FRAME_CHARS + common_prefix(_as_text(old), _as_text(new)))
        chars += _message_chars(new)
        if index == 0:
            chars += _tools_chars(request)
    return chars


def fits_context(repaired: Request, given: Request, base: Held, host: Host) -> bool:
    """Tells whether the repaired request leaves room for its reply, or at least is no longer than the client's."""
    if size_chars(repaired) <= size_chars(given):
        return True
    if base.reply and base.reply.prompt_tokens:
        counted_tokens, uncounted = base.reply.prompt_tokens, Request(repaired.messages[len(base.sent.messages) :])
    else:
        counted_tokens, uncounted = 0, repaired
    attachments = sum(len(attachments_of(message)) for message in uncounted.messages)
    tokens = counted_tokens + ESTIMATE_MARGIN * request_tokens(uncounted) + ATTACHMENT_TOKENS * attachments
    # An output limit as large as the context only means that there is none.
    asked_tokens = given.max_tokens if given.max_tokens < host.context_tokens else 0
    return tokens + max(asked_tokens, host.reply_tokens) <= host.context_tokens
