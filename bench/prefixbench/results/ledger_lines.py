"""The lines of a run folder's ledger."""

from typing import Literal

from prefixbench.core.causes import Agent, Cause, Detail, ServerCause
from prefixbench.core.requests import Kind
from prefixbench.results.lines import Line

FEW_TOKENS = 16  # a request that loses no more is not worth a finding


class Entry(Line, kw_only=True, omit_defaults=True):
    """Where one request's tokens went, in ledger.jsonl. The fields of PARTS add up to `prompt_tokens`."""

    number: int
    conversation: str
    turn: int
    kind: Kind
    prompt_tokens: int
    reusable_tokens: int
    cached_tokens: int | None  # where it is unknown, `reusable_tokens` takes its place in the sum
    new_tokens: int = 0
    resent_client_tokens: int = 0
    resent_template_tokens: int = 0
    rounding_tokens: int = 0
    lost_tokens: int = 0
    unexplained_tokens: int = 0
    reply_tokens: int = 0  # the part of `new_tokens` that a live server would hold, as it had written them
    cause: Cause
    where: str | None = None
    server_cause: ServerCause | None = None
    evidence: Literal["observed", "inferred"] | None = None
    server_where: str | None = None
    ttft_s: float | None = None
    approximate: bool = False
    likely: bool = False  # `cause` is inferred from the server's count, and not seen in the rendered prompt alone
    truncated: bool = False  # the server seems to have cut the prompt
    cut_tokens: int = 0  # by about this many, which are not in `prompt_tokens`
    detail: Detail | None = None  # these four choose the fix
    server_detail: Detail | None = None
    agent: Agent | None = None
    engine: str | None = None


PARTS = {
    "cached_tokens": "cached",
    "new_tokens": "new",
    "resent_client_tokens": "resent: client",
    "resent_template_tokens": "resent: template",
    "rounding_tokens": "rounding",
    "lost_tokens": "lost in server",
    "unexplained_tokens": "unexplained",
}


class Excerpt(Line, kw_only=True):
    """The text at which a request left its predecessor, in text/excerpts.jsonl."""

    number: int
    before: str
    after: str
