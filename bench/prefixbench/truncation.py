"""Signs that a server cut a prompt and answered all the same, as Ollama does."""

from prefixbench.chat import Reply, Request, estimate_tokens, text_of

# No tokenizer is known to need less than this share of `_least_tokens`.
LEAST_SHARE = 0.6
CLEAR_GROWTH_TOKENS = 50


def _least_tokens(request: Request, start: int = 0) -> float:
    """Leaves out tools, calls and reasoning, which some templates do not render."""
    texts = map(text_of, request.messages[start:])
    return LEAST_SHARE * sum(min(estimate_tokens(text), len(text) / 4) for text in texts)


def too_short(request: Request, reply: Reply) -> bool:
    return reply.prompt_tokens is not None and reply.prompt_tokens < _least_tokens(request)


def did_not_grow(before: Request, before_tokens: int | None, request: Request, reply: Reply) -> bool:
    """The messages only grew, yet the count did not."""
    known = len(before.messages)
    if before_tokens is None or reply.prompt_tokens is None or reply.prompt_tokens > before_tokens:
        return False
    return (
        list(request.messages[:known]) == list(before.messages)
        and list(request.tools) == list(before.tools)
        and not any("reasoning_content" in message or "reasoning" in message for message in before.messages)
        and _least_tokens(request, known) > CLEAR_GROWTH_TOKENS
    )
