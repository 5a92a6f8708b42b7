"""Finds out whether the server cuts a prompt that is too long for it, and answers all the same."""

from http import HTTPStatus

from prefixbench.checker.prober import ASSUMED_CONTEXT_TOKENS, TINY_TOKENS, Prober, RefusedError
from prefixbench.checker.result import Case, Name, Outcome, ServerCheck
from prefixbench.core.requests import Request
from prefixbench.servers.server import Server

AGENT_CONTEXT_TOKENS = 32_000  # a server that cuts prompts below this will cut a coding agent's
MOST_COMPUTED_TOKENS = 42_000
MOST_SENT_TOKENS = 400_000
EXCESS = 1.25  # how far the prompt goes beyond the context
WHOLE_SHARE = 0.9  # a count below this share of what was sent shows a cut
_TOO_LONG = (None, HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


def _may_cut_an_agents_prompt(server: Server) -> bool:
    return server.facts.may_truncate and (server.known_context or AGENT_CONTEXT_TOKENS) < AGENT_CONTEXT_TOKENS


def is_urgent(server: Server) -> bool:
    """Tells whether a cut is both likely and quick to show, so that it should be tried before the cases."""
    return server.facts.drops_messages and _may_cut_an_agents_prompt(server)


def _probe(prober: Prober, tokens: int) -> Request:
    probes, text_tokens = prober.probes, prober.text_tokens(tokens)
    if not (prober.server.facts.drops_messages and prober.server.known_context):
        return probes.opening(text_tokens)
    # The server leaves the long message out, so it computes next to nothing.
    return probes.next_turn(probes.next_turn(probes.opening(TINY_TOKENS), tokens=text_tokens))


def _probe_tokens(prober: Prober) -> int | None:
    """Gives None where no prompt that tells anything is safe to send."""
    server = prober.server
    affordable_tokens = min(MOST_COMPUTED_TOKENS, prober.affordable_tokens(prober.left_s / 2))
    if server.known_context:
        tokens = int(EXCESS * server.known_context)
        is_quick = (server.facts.drops_messages or not server.facts.may_truncate) and tokens <= MOST_SENT_TOKENS
        return tokens if is_quick or server.known_context <= affordable_tokens else None
    if not server.facts.may_truncate:  # it has no limit, so a long prompt would only fill its memory
        return None
    # Attention makes a long prompt slower than its length suggests, so only a part of the time is planned for.
    tokens = max(affordable_tokens // 3, int(EXCESS * ASSUMED_CONTEXT_TOKENS))
    return tokens if affordable_tokens >= ASSUMED_CONTEXT_TOKENS else None


def open_cases(server: Server) -> list[Case]:
    """Gives what stands in the result until the long prompt is answered, since a likely cut is no all-clear."""
    if not _may_cut_an_agents_prompt(server):
        return []
    what = f"It was not tried. Keep prompts within {server.known_context:,} tokens: longer ones may be cut silently."
    return [Case(Name.LONG_PROMPT, Outcome.NOT_TRIED, what=what)]


async def try_long_prompt(prober: Prober, result: ServerCheck) -> None:
    tokens = _probe_tokens(prober)
    if tokens is None or prober.tiny[0].reply.prompt_tokens is None:
        return
    try:
        sent = await prober.send(_probe(prober, tokens))
    except RefusedError as refusal:
        if refusal.reply.http_status in _TOO_LONG:
            result.cuts_prompts, result.cases = False, []
        return
    result.cases = []
    if sent.prompt_tokens > (result.context_tokens or WHOLE_SHARE * tokens):
        result.notes.append(f"A prompt of {sent.prompt_tokens:,} tokens arrived whole. Longer ones were not tried.")
        return
    result.cuts_prompts = True
    result.context_tokens = result.context_tokens or sent.prompt_tokens
    what = f"The server cut it to fit {result.context_tokens:,} tokens, and answered as if nothing had happened."
    if result.context_tokens < AGENT_CONTEXT_TOKENS:
        fix = f"A coding agent needs 32,768 tokens or more: {prober.server.facts.fixes.context}."
        result.cases = [Case(Name.LONG_PROMPT, Outcome.LOST, tokens, sent.prompt_tokens, what, fix)]
