"""A run folder as pandas frames."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import pandas as pd

from prefixbench.analysis import summary
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.core.messages import Json
from prefixbench.results import integrity
from prefixbench.results.files import read_lines, read_meta
from prefixbench.results.ledger_lines import Entry, Excerpt
from prefixbench.results.lines import Event, FactScore, Line, PassResult, Record, Scrape, TextScore

# Nullable types, so that an unknown count is never a zero.
_DTYPES = {int: "Int64", float: "Float64", bool: "boolean"}


def _frame(folder: Path, kind: type[Line], given: Sequence[Line] | None = None) -> pd.DataFrame:
    lines = read_lines(folder, kind) if given is None else given
    columns = {}
    for field in msgspec.structs.fields(kind):
        types = (field.type,) if typing.get_origin(field.type) in (dict, list) else typing.get_args(field.type)
        dtype = _DTYPES.get((types or (field.type,))[0], "object")
        columns[field.name] = pd.Series([getattr(line, field.name) for line in lines], dtype=dtype)
    return pd.DataFrame(columns)


@dataclass
class Run:
    folder: Path
    meta: Json  # run.json

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row for each request, in the order in which they ended."""
        frame = _frame(self.folder, Record)
        frame["uncached_tokens"] = (frame.prompt_tokens - frame.cached_tokens - frame.credit_tokens).clip(lower=0)
        own_wait_s = (frame.ttft_s - self._credit_s(frame)).where(frame.kind == "turn", 0.0)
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
        """A row for each cold-started repeat of an arm that came to an end."""
        return _frame(self.folder, PassResult)

    @cached_property
    def events(self) -> pd.DataFrame:
        """A row for each compaction attempt, eviction check and lookup of a lost detail."""
        return _frame(self.folder, Event)

    @cached_property
    def facts(self) -> pd.DataFrame:
        """A row for each fact, as it stood at the end of its conversation."""
        return _frame(self.folder, FactScore)

    @cached_property
    def text_kept(self) -> pd.DataFrame:
        """A row for each conversation, with the words of its history and those that its last prompt still holds."""
        return _frame(self.folder, TextScore)

    @cached_property
    def entries(self) -> dict[str, list[Entry]]:
        arms: dict[str, list[Entry]] = {}
        for entry in read_lines(self.folder, Entry):
            arms.setdefault(entry.arm, []).append(entry)
        return arms

    @cached_property
    def ledger(self) -> pd.DataFrame:
        """A row for each request that succeeded, with where its tokens went and why."""
        return _frame(self.folder, Entry, [entry for entries in self.entries.values() for entry in entries])

    @cached_property
    def excerpts(self) -> dict[tuple[str, int, int], Excerpt]:
        return {(each.arm, each.repeat, each.number): each for each in read_lines(self.folder, Excerpt)}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The server's counters and gauges over time, under names that all engines share."""
        frame = _frame(self.folder, Scrape)
        return frame.drop(columns=["values", "series"]).join(pd.DataFrame(list(frame["values"]), dtype="Float64"))

    @cached_property
    def raw_metrics(self) -> pd.DataFrame:
        """The server's own series at the start and the end of each arm."""
        rows = [
            (s.arm, s.repeat, s.time_s, *item) for s in read_lines(self.folder, Scrape) for item in s.series.items()
        ]
        return pd.DataFrame(rows, columns=["arm", "repeat", "time_s", "series", "value"])

    @cached_property
    def conversations(self) -> pd.DataFrame:
        """A row for each conversation in each repeat of each arm."""
        return summary.by_conversation(self.requests)

    def summary(
        self, cache_price_ratio: float = summary.CACHE_PRICE_RATIO, prices: tuple[float, ...] = ()
    ) -> pd.DataFrame:
        """A row for each arm, with the fields of `report --format json`. Prices: cached, uncached, output."""
        return pd.DataFrame(summary.by_arm(self, cache_price_ratio, Prices(*prices))).convert_dtypes()


def load(folder: str | Path) -> Run:
    return Run(Path(folder), dict(read_meta(Path(folder))))
