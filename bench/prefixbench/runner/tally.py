"""Keeps what is needed to judge an arm, from its records as they are written."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from prefixbench.results.lines import Line, Prompt, Record


@dataclass
class Tally:
    write: Callable[[Line], None]
    keeps_lines: bool = False  # for the ledger
    prompts: list[Prompt] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    ttfts_s: "array[float]" = field(default_factory=lambda: array("f"))
    failed: int = 0
    first_error: str | None = None
    overcounted: int = 0
    least_cached_tokens: int | None = None  # in this round

    def add(self, line: Line) -> None:
        self.write(line)
        self.count(line)

    def count(self, line: Line) -> None:
        if isinstance(line, Prompt) and self.keeps_lines:
            self.prompts.append(line)
        if not isinstance(line, Record):
            return
        if self.keeps_lines:
            self.records.append(line)
        if line.ttft_s is not None:
            self.ttfts_s.append(line.ttft_s)
        if line.error:
            self.failed += 1
            self.first_error = self.first_error or line.error
        if (line.cached_tokens or 0) > (line.prompt_tokens or math.inf):
            self.overcounted += 1
        self.count_cached(line.cached_tokens)

    def count_cached(self, cached_tokens: int | None) -> None:
        if cached_tokens is None:
            return
        if self.least_cached_tokens is None or cached_tokens < self.least_cached_tokens:
            self.least_cached_tokens = cached_tokens
