"""A run folder as pandas frames."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Any

import msgspec
import pandas as pd

from prefixbench.analysis.conversations import by_conversation
from prefixbench.results import integrity
from prefixbench.results.files import read_lines
from prefixbench.results.ledger_lines import Entry, Excerpt
from prefixbench.results.lines import Event, FactScore, Line, PassResult, Record, Scrape, TaskScore, TextScore
from prefixbench.results.meta import RunMeta

# Nullable types, so that an unknown count is never a zero.
_DTYPES = {int: "Int64", float: "Float64", bool: "boolean"}


def _dtype(annotation: Any) -> str:
    """Gives the column type for a field, such as Int64 for `int | None`."""
    is_optional = isinstance(annotation, UnionType)
    plain_type = typing.get_args(annotation)[0] if is_optional else annotation
    return _DTYPES.get(plain_type, "object")


def _frame(folder: Path, kind: type[Line], given: Sequence[Line] | None = None) -> pd.DataFrame:
    lines = read_lines(folder, kind) if given is None else given
    columns = {}
    for field in msgspec.structs.fields(kind):
        columns[field.name] = pd.Series([getattr(line, field.name) for line in lines], dtype=_dtype(field.type))
    return pd.DataFrame(columns)


@dataclass
class RunFrames:
    """Reads each file of a run folder when it is first asked for."""

    folder: Path
    meta: RunMeta

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Gives a row for each request, in the order in which they ended."""
        frame = _frame(self.folder, Record)
        frame["uncached_tokens"] = (frame.prompt_tokens - frame.cached_tokens - frame.credit_tokens).clip(lower=0)
        first_output_s = frame.ttft_s.where(frame.is_streamed, frame.total_s)
        own_wait_s = (first_output_s - self._credit_s(frame)).where(frame.kind == "turn", 0.0)
        frame["wait_s"] = own_wait_s + frame.late_s + frame.held_s + frame.compute_s
        return frame

    def _credit_s(self, requests: pd.DataFrame) -> "pd.Series[float]":
        """Estimates the time that credited tokens took, from how each server's TTFT grows with its prefill."""
        credit_s = pd.Series(0.0, requests.index)
        if not requests.credit_tokens.any():
            return credit_s
        known = requests.dropna(subset=["ttft_s", "uncached_tokens"])
        for _, own in known.groupby(known.arm.map(lambda name: self.meta["arms"][name]["server"])):
            prefilled, ttft_s = (own.uncached_tokens + own.credit_tokens).astype(float), own.ttft_s.astype(float)
            if prefilled.nunique() > 1:
                token_s = max(0.0, prefilled.cov(ttft_s) / prefilled.var())
                capped_s = (ttft_s / prefilled.clip(lower=1)).clip(upper=token_s)
                credit_s[own.index] = own.credit_tokens.astype(float) * capped_s
        return credit_s

    @cached_property
    def damage(self) -> dict[tuple[str, int], str]:
        """Says what is wrong with each repeat of an arm whose lines were doubled or lost."""
        return integrity.damage(self.folder)

    @cached_property
    def passes(self) -> pd.DataFrame:
        """Gives a row for each cold-started repeat of an arm that came to an end."""
        return _frame(self.folder, PassResult)

    @cached_property
    def events(self) -> pd.DataFrame:
        """Gives a row for each compaction attempt, eviction check and lookup of a lost detail."""
        return _frame(self.folder, Event)

    @cached_property
    def facts(self) -> pd.DataFrame:
        """Gives a row for each fact, as it stood at the end of its conversation."""
        return _frame(self.folder, FactScore)

    @cached_property
    def text_kept(self) -> pd.DataFrame:
        """Gives a row for each conversation, with its words and those that its last prompt still holds."""
        return _frame(self.folder, TextScore)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """Gives a row for each task that the user's own agent ran, with whether it was solved."""
        return _frame(self.folder, TaskScore)

    @cached_property
    def entries(self) -> dict[str, list[Entry]]:
        arms: dict[str, list[Entry]] = {}
        for entry in read_lines(self.folder, Entry):
            arms.setdefault(entry.arm, []).append(entry)
        return arms

    @cached_property
    def ledger(self) -> pd.DataFrame:
        """Gives a row for each request that succeeded, with where its tokens went and why."""
        return _frame(self.folder, Entry, [entry for entries in self.entries.values() for entry in entries])

    @cached_property
    def excerpts(self) -> dict[tuple[str, int, int], Excerpt]:
        return {(each.arm, each.repeat, each.number): each for each in read_lines(self.folder, Excerpt)}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """Gives the server's counters and gauges over time, under names that all engines share."""
        frame = _frame(self.folder, Scrape)
        return frame.drop(columns=["values", "series"]).join(pd.DataFrame(list(frame["values"]), dtype="Float64"))

    @cached_property
    def raw_metrics(self) -> pd.DataFrame:
        """Gives the server's own series at the start and the end of each arm."""
        rows = []
        for scrape in read_lines(self.folder, Scrape):
            rows += [(scrape.arm, scrape.repeat, scrape.time_s, name, value) for name, value in scrape.series.items()]
        return pd.DataFrame(rows, columns=["arm", "repeat", "time_s", "series", "value"])

    @cached_property
    def conversations(self) -> pd.DataFrame:
        """Gives a row for each conversation in each repeat of each arm."""
        return by_conversation(self.requests)
