"""Finds the counts in a log that cannot be taken as they stand."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixbench.core.causes import Cause
from prefixbench.core.errors import several
from prefixbench.core.estimate import request_tokens
from prefixbench.core.requests import Call
from prefixbench.core.truncation import cut_calls
from prefixbench.results.ledger_lines import Entry

CHANCE_TOKENS = 64  # a template's preamble may be cached by any earlier request
LEAST_CONTEXT_TOKENS = 250  # no server cuts a prompt to less
ESTIMATE_MARGIN = 1.5  # how far a true count may pass our estimate


@dataclass(frozen=True)
class SuspectCounts:
    """The places of the calls whose prompt count does not fit their text."""

    cut: set[int]  # the server seems to have cut the prompt
    unfit: set[int]  # a cut cannot explain the count


def suspect_counts(calls: Sequence[Call]) -> SuspectCounts:
    """A cut leaves about as much as the context holds, and needs a text that could have filled it."""
    suspects, cut = cut_calls(calls), set()
    for number in suspects:
        count = calls[number].reply.prompt_tokens or 0
        if LEAST_CONTEXT_TOKENS <= count <= ESTIMATE_MARGIN * request_tokens(calls[number].request):
            cut.add(number)
    return SuspectCounts(cut, suspects - cut)


def doubts_about_counts(calls: Sequence[Call], entries: Sequence[Entry]) -> list[str]:
    """Lists the signs that the log's cached counts cannot be trusted."""
    signs = {
        "more tokens are cached than the prompt has, so that server's counts are inflated": sum(
            (calls[entry.number].reply.cached_tokens or 0) > entry.prompt_tokens for entry in entries
        ),
        "text that is new to this log was cached: the cache was already warm, or its counts are inflated": sum(
            entry.cause is Cause.FIRST_REQUEST and (entry.cached_tokens or 0) > entry.reusable_tokens + CHANCE_TOKENS
            for entry in entries
        ),
    }
    return [f"In {several(count, 'request')}, {sign}." for sign, count in signs.items() if count]
