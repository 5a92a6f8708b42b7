"""Finds a prefix that separate conversations nearly share."""

from dataclasses import replace
from itertools import islice

from prefixbench.core.alignment import align
from prefixbench.core.causes import Cause, Detail
from prefixbench.core.differences import Difference, differences, slight_cause
from prefixbench.core.estimate import estimate_tokens, tools_tokens
from prefixbench.core.messages import Message, split_system, text_of
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Call, Request
from prefixbench.core.similarity import differing_middles, mostly_alike, only_values_differ, system_text
from prefixbench.misses.rendering import Renderer, local_time

LEAST_GAIN_TOKENS = 64
MOST_COMPARED = 16


class Openings:
    """Remembers the first request of each conversation, by its system prompt."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._latest: dict[str, tuple[Call, Tokens]] = {}

    async def compare(self, call: Call, tokens: Tokens, shared_tokens: int) -> tuple[Difference | None, int]:
        """Returns what parts this opening from the most similar one, and how many more tokens they could share."""
        request, system = call.request, system_text(call.request)
        similar = self._latest.pop(system, None)
        if not similar:
            recent = islice(reversed(self._latest), MOST_COMPARED)
            similar = next((self._latest[text] for text in recent if mostly_alike(text, system)), None)
        self._latest[system] = call, tokens
        if not similar or len(tokens) - shared_tokens < LEAST_GAIN_TOKENS:
            return None, 0
        earlier, earlier_tokens = similar
        aligned = _with_opening_of(earlier.request, request)
        found = next(differences(aligned, request, align(aligned.messages, request.messages)), None)
        if not found:
            return None, 0
        possible = await self._renderer.tokens_if_accepted(aligned, local_time(call))
        gain = common_prefix(possible or "", earlier_tokens) - shared_tokens
        gain -= _own_tokens(earlier.request, request)
        if gain < LEAST_GAIN_TOKENS:
            return None, 0
        found = await self._earliest(aligned, call, tokens) or found
        detail = found.detail
        if not detail and found.cause in (Cause.VOLATILE_VALUE, Cause.SYSTEM_CHANGED, Cause.TOOLS_CHANGED):
            detail = Detail.ACROSS_CONVERSATIONS
        return replace(found, where=f"{found.where}, against {earlier.conversation}", detail=detail), gain

    async def _earliest(self, aligned: Request, call: Call, tokens: Tokens) -> Difference | None:
        placed = []
        edits = align(aligned.messages, call.request.messages)
        for found in islice(differences(aligned, call.request, edits), 3):  # the tools, the options and a message
            undone = found.undone and await self._renderer.tokens_if_accepted(found.undone, local_time(call))
            placed.append((common_prefix(undone or tokens, tokens), found))
        return min(placed, key=lambda pair: pair[0])[1] if placed else None


def _with_opening_of(earlier: Request, request: Request) -> Request:
    """Returns the request as it would be with the earlier one's system prompt, tools and volatile values.

    The options stay, since separate conversations have a right to salts and adapters of their own.
    """
    system, their_history = split_system(earlier.messages)
    history = split_system(request.messages)[1]
    for index, (theirs, ours) in enumerate(zip(their_history, history, strict=False)):
        if theirs != ours:
            history[index] = _with_values_of(theirs, ours)
            if history[index] != theirs:
                break
    return replace(request, messages=[*system, *history], tools=earlier.tools)


def _with_values_of(theirs: Message, ours: Message) -> Message:
    """Takes over the first line that differs, if it does so only in values and more text follows it."""
    if theirs["role"] != ours["role"] or not isinstance(ours.get("content"), str):
        return ours
    lines = text_of(ours).split("\n")
    for index, (their_line, line) in enumerate(zip(text_of(theirs).split("\n"), lines, strict=False)):
        if their_line != line:
            if len(line) > 200 or not only_values_differ(their_line, line):
                return ours
            lines[index] = their_line
            return {**ours, "content": "\n".join(lines)}
    return ours


def _own_tokens(earlier: Request, request: Request) -> int:
    """Estimates the part of the earlier opening that this one lacks, and that no order could have saved."""
    names = {tool["function"]["name"] for tool in request.tools}
    tokens = tools_tokens([tool for tool in earlier.tools if tool["function"]["name"] not in names])
    before, after = system_text(earlier), system_text(request)
    if before != after and not slight_cause(before, after):
        lines = set(after.splitlines())
        middle = differing_middles(before, after)[0]
        tokens += sum(estimate_tokens(line) for line in middle.splitlines() if line not in lines)
    return tokens
