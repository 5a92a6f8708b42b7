"""Corrects a turn's counts where the reply before it could not be left in the server's cache."""

from dataclasses import dataclass

from prefixbench.core.estimate import MESSAGE_FRAME_TOKENS, message_tokens
from prefixbench.core.messages import Message, functions_of, reasoning_of, text_of
from prefixbench.core.requests import Reply, Request

UNKNOWN_BLOCK_TOKENS = 128  # the largest block that is in common use for plain models


@dataclass(frozen=True)
class Exchange:
    """A turn's request, the server's answer to it, and the reply that the script goes on with."""

    request: Request
    reply: Reply
    script: Message


def reply_credit_tokens(before: Exchange, request: Request, reply: Reply, block_tokens: int | None) -> int:
    """Gives the tokens of the earlier reply that this turn prefilled, and that a live server would have held."""
    earlier_tokens, prompt_tokens, cached_tokens = before.reply.prompt_tokens, reply.prompt_tokens, reply.cached_tokens
    if before.reply.script_cached or earlier_tokens is None or prompt_tokens is None or not cached_tokens:
        return 0
    hit_reached_reply = cached_tokens >= earlier_tokens - (block_tokens or UNKNOWN_BLOCK_TOKENS)
    if not hit_reached_reply or not _sends_reply_back(before, request):
        return 0
    script_tokens = before.reply.script_tokens
    if script_tokens is None:  # the reply's share of what the prompt grew by
        added = request.messages[len(before.request.messages) :]
        share = (message_tokens(added[0]) - MESSAGE_FRAME_TOKENS) / sum(map(message_tokens, added))
        script_tokens = round(share * (prompt_tokens - earlier_tokens))
    already_cached_tokens = max(0, cached_tokens - earlier_tokens)
    return max(0, min(script_tokens - already_cached_tokens, prompt_tokens - cached_tokens - 1))


def _sends_reply_back(before: Exchange, request: Request) -> bool:
    known = len(before.request.messages)
    if len(request.messages) <= known or list(request.messages[:known]) != list(before.request.messages):
        return False
    returned, *following = request.messages[known:]
    has_reasoning = reasoning_of(before.script) or "</think>" in text_of(before.script)
    if has_reasoning and any(message["role"] == "user" for message in following):
        return False  # many templates drop the reasoning here, and nothing shows whether this one does
    return all(part(returned) == part(before.script) for part in (text_of, functions_of, reasoning_of))
