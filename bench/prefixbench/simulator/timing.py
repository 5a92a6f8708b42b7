"""Fits the time of a server's step to measured requests.

A request's times are sums of `Costs`, each multiplied by a term: the work that the server did meanwhile. For a request
that ran alone, the terms follow from its counts. For overlapping ones they come from a replay, which itself needs
costs, so the fit is repeated.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from prefixbench.core.errors import UserError
from prefixbench.simulator.costs import Costs, Work, attended_pairs
from prefixbench.simulator.measurements import Measurements, Timed, read_measurements
from prefixbench.simulator.replay import Floats, replayed_work

LEAST_REQUESTS = 12
LEAST_OUTPUT_TOKENS = 4  # fewer tell too little of decoding
FOLDS = 4
ROUNDS = 5
REWEIGHTINGS = 12
NOISE = 0.02  # smaller errors do not make a request count for more
READ_TERM, STEP_TERM, DECODE_TERM = 1, 2, 5  # places in `Costs`


@dataclass(frozen=True)
class Timing:
    costs: Costs
    knows_decoding: bool
    engine: str
    model: str
    median_error: float  # of TTFT, as a share, on requests that were left out of the fit
    high_error: float  # at the 90th percentile
    note: str


class _Rows(NamedTuple):
    """One row for each measured time, be it until a first token or from there to the last."""

    terms: Floats
    seconds: Floats
    request: Floats  # numbers the requests
    is_ttft: Floats

    def errors(self, costs: Floats) -> Floats:
        return np.abs(self.terms @ costs / self.seconds - 1)

    def misfits(self, costs: Floats) -> Floats:
        """Gives each error as a share of the longer of the two times, so that none is above 1."""
        predicted_s = self.terms @ costs
        return np.abs(predicted_s - self.seconds) / np.maximum(predicted_s, self.seconds)


def fit(path: Path) -> Timing:
    """Fits to a run folder, or to a file that `check` wrote."""
    measured = read_measurements(path)
    usable = len(_usable(measured))
    if usable < LEAST_REQUESTS:
        raise UserError(f"--fit needs {LEAST_REQUESTS} timed requests with cached counts, and {path} has {usable}.")
    return fit_measurements(measured)


def fit_measurements(measured: Measurements) -> Timing:
    usable = _usable(measured)
    guess = np.array(astuple(_first_guess(usable)))
    rows = _settled_rows(measured, guess)
    errors = np.zeros(len(rows.seconds))
    for fold in range(FOLDS):
        held_out = rows.request % FOLDS == fold
        others = _Rows(*(column[~held_out] for column in rows))
        errors[held_out] = rows.errors(_fitted(others, guess))[held_out]
    median, high = map(float, np.percentile(errors[rows.is_ttft == 1], [50, 90]))
    knows_decoding = not rows.is_ttft.all()
    note = (
        f"Times are fitted to {len(usable):,} requests of {measured.model} on {measured.engine}, with up to "
        f"{max(timed.prompt_tokens or 0 for timed in usable):,} tokens. On held-out requests, TTFT is off by "
        f"{median:.0%} at the median and {high:.0%} at the 90th percentile. No other figure includes that error."
    )
    if not _has_hits(measured):
        note += " None of them was mostly cached, so the time of a hit is not known to that error."
    if not knows_decoding:
        note += " None of them timed decoding, so waits under load are too short."
    elif not measured.overlapping:
        note += " All ran alone, so the error under load is not known."
    costs = Costs(*map(float, _fitted(rows, guess)))
    return Timing(costs, knows_decoding, measured.engine, measured.model, median, high, note)


def predicted_ttfts_s(measured: Measurements, costs: Costs) -> Floats:
    """Gives the TTFT of each request, first of those that ran alone. It uses none of their measured times."""
    return np.asarray(_terms(measured, costs)[0] @ astuple(costs))


def _requests(measured: Measurements) -> list[Timed]:
    return [*measured.alone, *(timed for requests in measured.overlapping for timed in requests)]


def _is_usable(timed: Timed) -> bool:
    if timed.cached_tokens is None or timed.prompt_tokens is None or timed.ttft_s is None:
        return False
    return timed.cached_tokens <= timed.prompt_tokens and timed.ttft_s > 0


def _usable(measured: Measurements) -> list[Timed]:
    return list(filter(_is_usable, _requests(measured)))


def _has_hits(measured: Measurements) -> bool:
    return any(2 * _computed_tokens(timed) < (timed.prompt_tokens or 0) for timed in _usable(measured))


def _settled_rows(measured: Measurements, costs: Floats) -> _Rows:
    """Gives the rows of the replay that came closest to the measured times."""
    tried = []
    for _ in range(ROUNDS if measured.overlapping else 1):
        rows = _rows(measured, Costs(*map(float, costs)))
        tried.append((float(rows.misfits(costs).mean()), rows))
        # A queue magnifies any error, so going all the way to the new costs would overshoot.
        fitted = _fitted(rows, costs)
        costs = fitted if len(tried) == 1 else (costs + fitted) / 2
    return min(tried, key=lambda pair: pair[0])[1]


def _first_guess(usable: Sequence[Timed]) -> Costs:
    """Takes the quickest prefill and the quickest decoding, which others disturbed least."""
    token_s = min((timed.ttft_s or 0) / max(1, _computed_tokens(timed)) for timed in usable)
    steps_s = [_decoding_s(timed) / ((timed.output_tokens or 1) - 1) for timed in usable if _decoding_s(timed)]
    return Costs(step_s=min(steps_s, default=0.0), token_s=token_s)


def _computed_tokens(timed: Timed) -> int:
    return (timed.prompt_tokens or 0) - (timed.cached_tokens or 0)


def _decoding_s(timed: Timed) -> float:
    """Gives 0 where it was not timed."""
    if (timed.output_tokens or 0) < LEAST_OUTPUT_TOKENS or timed.total_s is None or timed.ttft_s is None:
        return 0.0
    return max(0.0, timed.total_s - timed.ttft_s)


def _terms(measured: Measurements, costs: Costs) -> tuple[Floats, Floats]:
    """Gives the terms of each request's TTFT, and those of its decoding."""
    prefills, decodings = [], []
    for timed in measured.alone:
        computed, later_tokens = _computed_tokens(timed), (timed.output_tokens or 1) - 1
        steps = math.ceil(computed / measured.batching.step_tokens)
        prefills.append(Work(steps, computed, attended_pairs(timed.cached_tokens or 0, computed), 0))
        decodings.append(Work(later_tokens, later_tokens, 0, attended_pairs(timed.prompt_tokens or 0, later_tokens)))
    for requests in measured.overlapping:
        before, after = replayed_work(requests, measured.batching, measured.capacity_tokens, costs)
        prefills += list(before)
        decodings += list(after)
    reading = np.array([(1, timed.prompt_tokens or 0) for timed in _requests(measured)], dtype=float)
    return np.hstack([reading, prefills]), np.hstack([np.zeros_like(reading), decodings])


def _rows(measured: Measurements, costs: Costs) -> _Rows:
    ttft_terms, decoding_terms = _terms(measured, costs)
    found = []
    for number, timed in enumerate(_requests(measured)):
        if not _is_usable(timed):
            continue
        found.append((ttft_terms[number], timed.ttft_s, number, True))
        if _decoding_s(timed):
            found.append((decoding_terms[number], _decoding_s(timed), number, False))
    terms, seconds, request, is_ttft = (np.array(column, dtype=float) for column in zip(*found, strict=True))
    # Requests are numbered anew, since usable ones may all fall into one fold.
    request = np.unique(request, return_inverse=True)[1].astype(float)
    if is_ttft.all():  # nothing then tells a step's cost from a request's
        terms[:, [STEP_TERM, DECODE_TERM]] = 0
    if not _has_hits(measured):  # nothing then tells reading a token from computing it
        terms[:, READ_TERM] = 0
    return _Rows(terms, seconds, request, is_ttft)


def _fitted(rows: _Rows, costs: Floats) -> Floats:
    """Improves on `costs`. Errors count in proportion to the time, so that short requests matter as much as long ones.

    They are not squared: a replay may start a request just before memory runs out that really came just after.
    """
    for _ in range(REWEIGHTINGS):
        longer_s = np.maximum(rows.seconds, rows.terms @ costs)
        weights = 1 / (longer_s * np.sqrt(np.maximum(rows.misfits(costs), NOISE)))
        weighted = rows.terms * weights[:, None]
        scale = np.maximum(weighted.max(axis=0), 1e-12)
        costs = nnls(weighted / scale, rows.seconds * weights)[0] / scale
    return costs
