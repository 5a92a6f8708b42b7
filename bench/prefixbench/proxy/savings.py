"""Estimates what a strategy saves. The agent's own request is never sent, so the server cannot count it."""

import json

from prefixbench.core.estimate import message_tokens, request_tokens, tools_tokens
from prefixbench.core.messages import split_system, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Reply, Request
from prefixbench.wire.json_bytes import encode

# A server's count also holds its template and images, so on a short prompt it says little about the tokenizer.
LEAST_SCALE, MOST_SCALE = 0.7, 1.5


def _scale(sent: Request, counted_tokens: int | None) -> float:
    """Gives the server's tokens for each estimated one."""
    if not counted_tokens:
        return 1.0
    return min(MOST_SCALE, max(LEAST_SCALE, counted_tokens / max(1, request_tokens(sent))))


def own_size(given: Request, sent: Request, counted_tokens: int) -> int:
    """Gives the size that the client's own request would have had, but never less than the size of what was sent."""
    removed_tokens = max(0, request_tokens(given) - request_tokens(sent))
    return counted_tokens + round(removed_tokens * _scale(sent, counted_tokens))


def reusable_tokens(earlier: Request, request: Request) -> int:
    """Estimates the prefix that two prompts share, if the tools come after the system prompt."""
    tools_place = len(split_system(request.messages)[0])
    tokens = 0
    for place, (old, new) in enumerate(zip(earlier.messages, request.messages, strict=False)):
        if place == tools_place:
            if earlier.tools is not request.tools and encode(earlier.tools) != encode(request.tools):
                return tokens + _shared_tool_tokens(earlier, request)
            tokens += tools_tokens(request.tools)
        if old != new:
            shared_chars = common_prefix(text_of(old), text_of(new))
            return tokens + message_tokens(new) * shared_chars // max(1, len(text_of(new)))
        tokens += message_tokens(new)
    return tokens


def _shared_tool_tokens(earlier: Request, request: Request) -> int:
    old, new = json.dumps(earlier.tools), json.dumps(request.tools)
    return tools_tokens(request.tools) * common_prefix(old, new) // len(new)


def saved_tokens(given_before: Request, given: Request, cached: Request, sent: Request, reply: Reply) -> int:
    """Estimates how many more tokens the server would have had to compute for the client's own request."""
    if reply.error:
        return 0
    scale = _scale(sent, reply.prompt_tokens)
    reused_without: float = reusable_tokens(given_before, given)
    reused_with: float = reusable_tokens(cached, sent)
    if reply.cached_tokens is not None and reply.cached_tokens < 0.8 * scale * reused_with:
        # The server did not keep the prefix, and would have done no better for the client's own request.
        reused_with = reply.cached_tokens / scale
        reused_without = min(reused_without, reused_with)
    return round(scale * (request_tokens(given) - reused_without - request_tokens(sent) + reused_with))


def cost_tokens(cached: Request, request: Request, reply: Reply) -> int:
    """Gives the uncached tokens of a request that the client did not make."""
    if reply.prompt_tokens is not None and reply.cached_tokens is not None:
        return reply.prompt_tokens - reply.cached_tokens
    return request_tokens(request) - reusable_tokens(cached, request)
