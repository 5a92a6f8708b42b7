"""Runs `repair` over a log, to say how much of each finding it would save."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from prefixbench.core.causes import Cause, Detail
from prefixbench.core.prefix import PrefixTree
from prefixbench.core.requests import Call, Request
from prefixbench.misses.rendering import Renderer, local_time
from prefixbench.results.ledger_lines import FEW_TOKENS, Entry
from prefixbench.strategies import Host, make_strategy

AMPLE_CONTEXT_TOKENS = 1 << 30  # a log does not say how large the server's context was


async def repair_savings(calls: Sequence[Call], entries: Sequence[Entry], renderer: Renderer) -> Counter[Cause]:
    """Gives the tokens saved for each cause, after paying for the notes and for any miss that is only put off."""
    conversations: dict[str, list[Entry]] = {}
    for entry in entries:
        conversations.setdefault(entry.conversation, []).append(entry)
    savings: Counter[Cause] = Counter()
    for own in conversations.values():
        if any(entry.resent_client_tokens > FEW_TOKENS for entry in own[1:]):
            savings.update(await _of_conversation([calls[entry.number] for entry in own], own, renderer))
    return savings


async def _of_conversation(calls: Sequence[Call], entries: Sequence[Entry], renderer: Renderer) -> Counter[Cause]:
    repaired = await _repaired(calls)
    savings: Counter[Cause] = Counter()
    if all(new.request is old.request for old, new in zip(calls, repaired, strict=True)):
        return savings
    before, after = _Cache(renderer), _Cache(renderer)
    mended: Cause | None = None  # the cause of the latest miss that was avoided
    for entry, call, repaired_call in zip(entries, calls, repaired, strict=True):
        old_tokens, new_tokens = (
            await before.computed_tokens(call, entry),
            await after.computed_tokens(repaired_call, entry),
        )
        if old_tokens is None or new_tokens is None:
            return Counter()  # the template refuses what `repair` would send
        if entry.resent_client_tokens and repaired_call.request is not call.request:
            mended = entry.cause
        if mended:
            scale = 1 if entry.truncated else entry.prompt_tokens / before.prompt_tokens
            savings[mended] += round((old_tokens - new_tokens) * scale)
    return savings


async def _repaired(calls: Sequence[Call]) -> list[Call]:
    strategy, host = make_strategy("repair"), Host(AMPLE_CONTEXT_TOKENS)
    repaired = []
    for call in calls:
        request = await strategy.prepare(call.request, host)
        strategy.observe(request, call.reply)
        repaired.append(replace(call, request=request))
    return repaired


class _Cache:
    """Keeps every prompt of one conversation, as the ledger's `reusable_tokens` does."""

    def __init__(self, renderer: Renderer) -> None:
        self.prompt_tokens = 0  # of the latest call
        self._renderer = renderer
        self._tree = PrefixTree()
        self._latest: Call | None = None

    async def computed_tokens(self, call: Call, entry: Entry) -> int | None:
        """Gives the tokens of the call that are not cached, or None if the template refuses it."""
        if self._latest and entry.detail is Detail.REPLY_ALTERED:
            # This loss lies in the reply, which the server holds as the model wrote it.
            earlier = self._latest.request
            await self._add(replace(earlier, messages=[*earlier.messages, self._latest.reply.message]), call)
        self._latest = call
        return await self._add(call.request, call)

    async def _add(self, request: Request, call: Call) -> int | None:
        tokens = await self._renderer.tokens_if_accepted(request, local_time(call))
        if tokens is None:
            return None
        self.prompt_tokens = len(tokens)
        shared_tokens, _ = self._tree.add(tokens, 0)
        return len(tokens) - shared_tokens
