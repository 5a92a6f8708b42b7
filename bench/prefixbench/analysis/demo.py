"""Reads the KV cache demo's own result files. They are parsed, never evaluated."""

import ast
import json
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from prefixbench.analysis.numbers import percent
from prefixbench.analysis.summary import token_fields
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


def demo_rows(paths: list[Path], cache_price_ratio: float) -> list[Json]:
    """A row for each result, `correct` first."""
    results = [(path, mode, result) for path in paths for mode, result in _results(path)]
    results.sort(key=lambda found: found[1] != "correct")
    repeated = Counter(mode for _, mode, _ in results)
    rows = []
    for path, mode, result in results:
        name = mode if repeated[mode] == 1 else f"{mode} {path.stem.removeprefix(f'result_{mode}_')}"
        rows.append(_row(name, mode, _metrics(path, result["metrics"]), result.get("success"), cache_price_ratio))
    base = rows[0]
    for row in rows:
        comparable = base["status"] == "ok" and row is not base
        verdict = Verdict.TOO_FEW if comparable else Verdict.NO_BASELINE
        if row["status"] != "ok":
            verdict = Verdict.FAILED
        elif row is base:
            verdict = Verdict.BASELINE
        row |= {"baseline": base["arm"], "verdict": verdict, "time_verdict": verdict, "token_verdict": verdict}
        for name, measure in (("uncached", "uncached_tokens"), ("wait_s", "wait_s")):
            known = verdict == Verdict.TOO_FEW and row[measure] is not None and base[measure]
            row[f"{name}_change"] = row[measure] - base[measure] if known else None
            row[f"{name}_ratio"] = row[measure] / base[measure] if known else None
    return rows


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


def _row(name: str, mode: str, metrics: Metrics, success: object, cache_price_ratio: float) -> Json:
    times = metrics.ttft_per_iteration or ([] if metrics.ttft is None else [metrics.ttft])
    counted = metrics.cache_hits + metrics.cache_misses
    tokens = token_fields(
        metrics.prompt_tokens, metrics.cached_tokens if counted or metrics.cached_tokens else None, cache_price_ratio
    )
    failed = success is not None and str(success).lower() != "true"
    return {
        "arm": name,
        "strategy": mode,
        "label": name,
        "group": "",
        "source": "demo",
        "status": "failed" if failed else "ok",
        "failed": int(failed),
        "conversations": 1,
        "turns": metrics.iterations,
        **tokens,
        "output_tokens": metrics.completion_tokens,
        "hit_pct": percent(metrics.cache_hits, counted),
        "uncached_per_conversation": tokens["uncached_tokens"],
        "wait_s": sum(metrics.ttft_per_iteration) or None,
        "first_ttft_s": metrics.ttft,
        "mean_ttft_s": mean(times) if times else None,
        "total_s": metrics.total_time,
    }
