"""Prefill and decode times, fitted to a measured run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from prefixbench.core.errors import UserError
from prefixbench.results.files import read_lines, read_meta
from prefixbench.results.lines import Record

LEAST_REQUESTS = 12
FOLDS = 4
Floats = NDArray[np.float64]


def _terms(prompt: Any, cached: Any) -> Floats:
    """A fixed cost, reading the prompt, computing each token, and its attention to all before it."""
    computed = prompt - cached
    return np.array([prompt * 0 + 1, prompt, computed, computed * (cached + computed / 2)], dtype=float).T


def _fitted(terms: Floats, seconds: Floats) -> Floats:
    """Least relative error, so that short requests count as much as long ones."""
    weighted = terms / seconds[:, None]
    scale = np.maximum(weighted.max(axis=0), 1e-12)
    return np.asarray(nnls(weighted / scale, np.ones(len(seconds)))[0] / scale)


@dataclass(frozen=True)
class Timing:
    prefill: Floats
    decode: Floats | None  # for one token: a fixed cost, and one that grows with depth
    note: str

    def ttft_s(self, prompt_tokens: int, cached_tokens: int) -> float:
        return float(_terms(prompt_tokens, cached_tokens) @ self.prefill)

    def decode_s(self, prompt_tokens: int, output_tokens: int) -> float | None:
        if output_tokens <= 1:
            return 0.0
        return None if self.decode is None else float((output_tokens - 1) * (self.decode @ [1, prompt_tokens]))


def fit(folder: Path) -> Timing:
    """Uses the requests that ran alone. The error is that on requests left out of the fit."""
    meta = read_meta(folder)
    if meta["source"] != "measured" or len({(s["engine"], s["model"]) for s in meta["servers"].values()}) != 1:
        raise UserError(f"{folder} is not a measured run of one engine and model: give --fit one that is.")
    alone = {name for name, arm in meta["arms"].items() if not arm["load"]["overlapping"]}
    fields = ("prompt_tokens", "cached_tokens", "output_tokens", "ttft_s", "total_s")
    records = (r for r in read_lines(folder, Record) if r.arm in alone and r.status == "ok" and not r.abandoned)
    rows = [row for record in records if None not in (row := [getattr(record, name) for name in fields])]
    if len(rows) < LEAST_REQUESTS:
        raise UserError(
            f"--fit needs {LEAST_REQUESTS} serial requests with cached counts, and {folder} has {len(rows)}."
        )
    prompt, cached, output, ttft_s, total_s = np.array(rows, dtype=float).T
    terms, fold, errors = _terms(prompt, cached), np.arange(len(rows)) % FOLDS, np.zeros(len(rows))
    for held_out in (fold == number for number in range(FOLDS)):
        errors[held_out] = terms[held_out] @ _fitted(terms[~held_out], ttft_s[~held_out]) / ttft_s[held_out] - 1
    median, high = np.percentile(abs(errors), [50, 90])
    long = (output > 1) & (total_s > ttft_s)
    each_s = (total_s - ttft_s)[long] / (output[long] - 1)
    decode = _fitted(_terms(prompt[long], 0)[:, :2], each_s) if long.any() else None
    server = next(iter(meta["servers"].values()))
    note = (
        f"Times are fitted to {len(rows):,} requests of {server['model']} on {server['engine']}, with up to "
        f"{prompt.max():,.0f} tokens. TTFT is off by {median:.0%} at the median and {high:.0%} at the 90th percentile. "
        "The intervals leave that error out."
    )
    return Timing(_fitted(terms, ttft_s), decode, note)
