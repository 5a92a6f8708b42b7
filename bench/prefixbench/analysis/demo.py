"""Reads the KV cache demo's own result files. They are parsed, never evaluated."""

import ast
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from prefixbench.analysis.arm_summary import ArmSummary, Change, Comparison, Status
from prefixbench.analysis.measures import Times
from prefixbench.analysis.numbers import percent
from prefixbench.analysis.summary import token_shares
from prefixbench.analysis.verdict import Verdict
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json

MAX_FILE_BYTES = 64 << 20


class Metrics(BaseModel):
    ttft: NonNegativeFloat | None = None
    ttft_per_iteration: list[NonNegativeFloat] = []
    total_time: NonNegativeFloat | None = None
    iterations: NonNegativeInt
    cache_hits: NonNegativeInt = 0
    cache_misses: NonNegativeInt = 0
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt | None = None
    cached_tokens: NonNegativeInt | None = None


def demo_summaries(paths: list[Path], cache_price_ratio: float) -> list[ArmSummary]:
    """Gives a summary of each result, with `correct` first."""
    results = [(path, mode, result) for path in paths for mode, result in _results(path)]
    results.sort(key=lambda found: found[1] != "correct")
    repeated = Counter(mode for _, mode, _ in results)
    arms = []
    for path, mode, result in results:
        name = mode if repeated[mode] == 1 else f"{mode} {path.stem.removeprefix(f'result_{mode}_')}"
        arms.append(_summary(name, mode, _metrics(path, result["metrics"]), result.get("success"), cache_price_ratio))
    return [replace(arm, baseline=arms[0].arm, comparison=_compared(arm, arms[0])) for arm in arms]


def _compared(arm: ArmSummary, base: ArmSummary) -> Comparison:
    """The demo runs each mode once, which is too few for an interval."""
    verdict = Verdict.TOO_FEW
    if not arm.is_ok:
        verdict = Verdict.FAILED
    elif arm is base:
        verdict = Verdict.BASELINE
    elif not base.is_ok:
        verdict = Verdict.NO_BASELINE

    def change(value: float | None, base_value: float | None) -> Change | None:
        if verdict != Verdict.TOO_FEW or value is None or not base_value:
            return None
        return Change(value / base_value, None, base_value)

    return Comparison(
        verdict=verdict,
        time_verdict=verdict,
        token_verdict=verdict,
        uncached=change(arm.tokens.uncached_tokens, base.tokens.uncached_tokens),
        wait=change(arm.times.wait_s, base.times.wait_s),
    )


def _results(path: Path) -> list[tuple[str, Json]]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, so it is not a result of the demo.")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}): give a run folder or a result of the demo.") from None
    if isinstance(data, dict) and "mode" in data:
        data = {str(data["mode"]): data}
    if not (isinstance(data, dict) and data and all(isinstance(r, dict) and "metrics" in r for r in data.values())):
        raise UserError(f"{path} has no `mode` and `metrics`: give a run folder or a result of the demo.")
    return list(data.items())


def _metrics(path: Path, value: Any) -> Metrics:
    try:
        if isinstance(value, str):  # the repr of a dataclass
            call = ast.parse(value.strip(), mode="eval").body
            if not isinstance(call, ast.Call) or call.args or ast.unparse(call.func) != "AgentMetrics":
                raise ValueError
            value = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return Metrics.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path}: in metrics.{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(f"{path}: `metrics` is neither an object nor AgentMetrics(...) with plain values.") from None


def _summary(name: str, mode: str, metrics: Metrics, success: object, cache_price_ratio: float) -> ArmSummary:
    ttfts_s = metrics.ttft_per_iteration or ([] if metrics.ttft is None else [metrics.ttft])
    counted_requests = metrics.cache_hits + metrics.cache_misses
    cached_tokens = metrics.cached_tokens if counted_requests or metrics.cached_tokens else None
    tokens = token_shares(metrics.prompt_tokens, cached_tokens, cache_price_ratio)
    failed = success is not None and str(success).lower() != "true"
    return ArmSummary(
        arm=name,
        strategy=mode,
        label=name,
        source="demo",
        status=Status.FAILED if failed else Status.OK,
        failed=int(failed),
        conversations=1,
        turns=metrics.iterations,
        requests=metrics.iterations,
        tokens=replace(
            tokens,
            output_tokens=metrics.completion_tokens,
            hit_pct=percent(metrics.cache_hits, counted_requests),
            uncached_per_conversation=tokens.uncached_tokens,
        ),
        times=Times(
            wait_s=sum(metrics.ttft_per_iteration) or None,
            first_ttft_s=metrics.ttft,
            mean_ttft_s=mean(ttfts_s) if ttfts_s else None,
            total_s=metrics.total_time,
        ),
        baseline=name,
    )
