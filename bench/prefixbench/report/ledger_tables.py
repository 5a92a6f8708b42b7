"""The ledger as a table, for `explain` and for every run's report."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefixbench.report.phrases import percent_down
from prefixbench.report.table import Table, one_line

Sums = Mapping[str, Any]  # a ledger's totals, under the names of their JSON fields

COLUMNS = {
    "prompt_tokens": ("Prompt", "all tokens sent, which the parts add up to"),
    "reusable_tokens": ("Reusable", "the start of the prompt that was sent before"),
    "cached_tokens": ("Cached", "taken from the cache"),
    "new_tokens": ("New", "never sent before"),
    "resent_client_tokens": ("Resent:\nclient", "computed again, as the agent changed something in front of them"),
    "resent_template_tokens": ("Resent:\ntemplate", "computed again, as the chat template changed something"),
    "rounding_tokens": ("Rounding", "lost because the server caches whole blocks"),
    "lost_tokens": ("Lost in\nserver", "reusable, but no longer held"),
    "unexplained_tokens": ("Unexplained", "reusable, and not reused for no known reason"),
    "reply_tokens": ("Replies\nin new", "the model's own replies among the new tokens"),
}
ALWAYS_SHOWN = ("prompt_tokens", "cached_tokens", "new_tokens")


def ledger_table(names: list[str], sums: Sequence[Sums]) -> Table:
    """Gives a row for each name. Without cached counts, only what the requests themselves show is given."""
    has_counts = any(own["cached_tokens"] is not None for own in sums)
    hidden = "reusable_tokens" if has_counts else "cached_tokens"
    fields = [field for field in COLUMNS if field in ALWAYS_SHOWN or any(own[field] for own in sums)]
    fields = [field for field in fields if field != hidden]
    rows = []
    for name, own in zip(names, sums, strict=True):
        counts = ["unknown" if own[field] is None else f"{own[field]:,}" for field in fields]
        share = _reused_pct(own) if has_counts else own["reuse_pct"]
        rows.append([name, *counts, "-" if share is None else percent_down(share)])
    columns = dict(COLUMNS[field] for field in fields)
    if has_counts:
        columns["Reused%"] = "the share of the tokens sent before that came from the cache"
    else:
        columns["Reusable%"] = "the share of the tokens sent before that a cache could have reused"
    meanings = {one_line(heading): meaning for heading, meaning in columns.items()}
    caption = "A cause that cost no tokens has no column."
    return Table("Where the tokens went", ["Arm", *columns], rows, caption, meanings=meanings)


def _reused_pct(sums: Sums) -> float | None:
    """Unlike `reuse_pct`, this counts what the server lost too."""
    sent_before = sums["prompt_tokens"] - sums["new_tokens"]
    if sums["cached_tokens"] is None or not sent_before:
        return None
    return float(100 * sums["cached_tokens"] / sent_before)
