"""Signs that a server cut a prompt and answered all the same, as Ollama does."""

from collections.abc import Sequence

from prefixbench.core.estimate import estimate_tokens, tools_tokens
from prefixbench.core.messages import text_of
from prefixbench.core.requests import Call, Reply, Request

# No tokenizer is known to need less than this share of `_least_tokens`.
LEAST_SHARE = 0.6
CLEAR_GROWTH_TOKENS = 50
CONTEXT_STEP_TOKENS = 1024  # context sizes are multiples of this
LIMIT_SLACK_TOKENS = 8  # a server may keep a few tokens more or fewer than its limit
CLEAR_EXCESS = 1.3  # how far an estimate must pass a count that looks like a limit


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


def cut_calls(calls: Sequence[Call]) -> set[int]:
    """Returns the places of the logged calls whose prompts the server seems to have cut."""
    cut: set[int] = set()
    latest: dict[str, list[int]] = {}  # of each conversation, the last calls that grew and all got one count
    largest = max((call.reply.prompt_tokens or 0 for call in calls), default=0)
    for number, call in enumerate(calls):
        count = call.reply.prompt_tokens
        if not count:
            continue
        at_limit = _looks_like_a_limit(count) and count >= largest - LIMIT_SLACK_TOKENS
        if too_short(call.request, call.reply) or (at_limit and _usual_tokens(call.request) > CLEAR_EXCESS * count):
            cut.add(number)
        stuck = latest.setdefault(call.conversation, [])
        if stuck and not _grew_uncounted(calls[stuck[-1]], call):
            stuck.clear()
        stuck.append(number)
        if len(stuck) >= (2 if at_limit else 3):
            cut.update(stuck[-3:])
    return cut


def _usual_tokens(request: Request) -> float:
    """Estimates the text and the tools, without the reasoning that a template may drop."""
    return _least_tokens(request) / LEAST_SHARE + tools_tokens(request.tools)


def _looks_like_a_limit(count: int) -> bool:
    nearest = round(count / CONTEXT_STEP_TOKENS) * CONTEXT_STEP_TOKENS
    return nearest > 0 and abs(count - nearest) <= LIMIT_SLACK_TOKENS


def _grew_uncounted(previous: Call, call: Call) -> bool:
    known, messages = previous.request.messages, call.request.messages
    if previous.reply.prompt_tokens != call.reply.prompt_tokens or len(messages) <= len(known):
        return False
    return list(messages[1 : len(known)]) == list(known[1:])
