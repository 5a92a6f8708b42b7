"""Checks the fit against timings that others have published. `perf/planning.py` uses it too."""

import csv
import json
from dataclasses import replace

import msgspec

from prefixbench.engines.scheduling import Batching, batching_of
from prefixbench.engines.user_flags import UserFlags
from prefixbench.simulator.measurements import Measurements, Timed
from prefixbench.simulator.timing import fit_measurements, predicted_ttfts_s


def gpu_run(folder):
    """A vLLM run in LLMServingSim's format. It has no cached counts, and at most 8% could be reused."""
    meta = json.loads((folder / "meta.json").read_text())
    rows = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    rows.sort(key=lambda row: row["queued_ts"])
    requests = []
    for row in rows:
        ttft_s, total_s = row["first_token_ts"] - row["queued_ts"], row["last_token_ts"] - row["queued_ts"]
        sent_s = row["queued_ts"] - rows[0]["queued_ts"]
        requests.append(Timed(row["input_toks"], 0, row["output_toks"], ttft_s, total_s, sent_s))
    settings = meta["engine_kwargs"]
    flags = UserFlags(["--max-num-batched-tokens", str(settings["max_num_batched_tokens"])])
    batching = batching_of("vllm", flags, True, settings["max_num_seqs"])
    capacity_tokens = meta.get("kv_cache", {}).get("num_kv_tokens")
    return Measurements("vllm", meta["model"], batching, [], [requests], capacity_tokens)


def later_ttft_error(run):
    """Fits to the times of the first third, and gives the error of the mean TTFT of the rest."""
    (requests,) = run.overlapping
    third = len(requests) // 3
    hidden = [msgspec.structs.replace(timed, ttft_s=None, total_s=None) for timed in requests[third:]]
    known = replace(run, overlapping=[requests[:third] + hidden])
    predicted_s = predicted_ttfts_s(known, fit_measurements(known).costs)[third:]
    return predicted_s.sum() / sum(timed.ttft_s for timed in requests[third:]) - 1


def serial_series(file):
    requests = []
    for row in csv.DictReader(file.read_text().splitlines()):
        counts = json.loads(row["server_timings_json"])
        cached, times_s = counts["cache_n"], (float(row["client_ttft_s"]), float(row["client_total_s"]))
        if row["is_warmup"] == "0":
            requests.append(Timed(cached + counts["prompt_n"], cached, counts["predicted_n"], *times_s))
    return Measurements("llamacpp", "Llama-3.1-8B", Batching(), requests, [])


def held_out_length_errors(series):
    """Leaves each length out in turn. Gives the error of its mean TTFT, by length and by whether it was a hit."""
    errors = {}
    for length in sorted({timed.prompt_tokens for timed in series.alone}):
        others = [timed for timed in series.alone if timed.prompt_tokens != length]
        costs = fit_measurements(replace(series, alone=others)).costs
        for is_hit in (False, True):
            own = [t for t in series.alone if t.prompt_tokens == length and bool(t.cached_tokens) == is_hit]
            predicted_s = predicted_ttfts_s(replace(series, alone=own), costs).sum()
            errors[length, is_hit] = predicted_s / sum(timed.ttft_s for timed in own) - 1
    return errors
