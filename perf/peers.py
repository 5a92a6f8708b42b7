"""Side by side with the best other tool for each job. Each is installed into its own cached environment."""

import json
import os
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

import prefixbench
from harness import PREFIXBENCH, TTFT_S, Cost, clock_server, cost, ratio, write_log
from prefixbench.engines.install import python_env
from prefixbench.models import CPU_MODEL

CLIENT_RUNS = 5
VERSIONS = {"aiperf": "0.13.0", "kvlint": "0.1.1", "kvcache-simulator": "0.1.3"}


def _peer(name: str) -> Path:
    return python_env(name, [f"{name}=={VERSIONS[name]}"]).with_name(name)


def client(work: Path) -> None:
    """32 conversations of 20 turns at once, with requests of up to 400 KB. One run is noisy, so this takes medians."""
    log = write_log(work / "log", 32, 20, 20_000)
    ours, theirs = [], []
    with clock_server() as url:
        for number in range(CLIENT_RUNS):
            ours.append(_our_replay(url, log, work / f"ours-{number}"))
            theirs.append(_aiperf_replay(url, log, work / f"theirs-{number}"))
    our, their = Replay(*np.median(ours, axis=0)), Replay(*np.median(theirs, axis=0))
    ratio("run: TTFT error p50 ÷ AIPerf's", our.median_error_ms, their.median_error_ms, 0.5, "ms")
    ratio("run: TTFT error p99 ÷ AIPerf's", our.p99_error_ms, their.p99_error_ms, 1, "ms")
    ratio("run: CPU time ÷ AIPerf's", our.cpu_s, their.cpu_s, 0.2, "s")
    ratio("run: memory ÷ AIPerf's", our.memory_mb, their.memory_mb, 0.5, "MB")


class Replay(NamedTuple):
    median_error_ms: float
    p99_error_ms: float
    cpu_s: float
    memory_mb: float


def _replay(ttfts_ms: np.ndarray, used: Cost) -> Replay:
    assert len(ttfts_ms) == 640
    median_ms, p99_ms = np.percentile(abs(ttfts_ms - 1000 * TTFT_S), [50, 99])
    return Replay(median_ms, p99_ms, used.cpu_s, used.memory_mb)


def _our_replay(url: str, log: Path, out: Path) -> Replay:
    config = {"server": {"url": url, "context": 200_000}, "workload": {"path": str(log)}}
    config |= {"strategies": ["as_recorded"], "load": {"concurrency": 32}}
    out.with_suffix(".yaml").write_text(json.dumps(config))
    used = cost(PREFIXBENCH, "run", out.with_suffix(".yaml"), "--out", out)
    return _replay(1000 * prefixbench.load(out).requests.ttft_s.to_numpy(float), used)


def _aiperf_replay(url: str, log: Path, out: Path) -> Replay:
    options = f"""--model {CPU_MODEL} --tokenizer {CPU_MODEL} --url {url} --endpoint-type chat --streaming
        --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui-type none
        --custom-dataset-type raw_payload --concurrency 32 --conversation-num 32""".split()
    options += ["--input-file", log.parent / "conversations", "--artifact-dir", out]
    used = cost(_peer("aiperf"), "profile", *options)
    lines = map(json.loads, (out / "profile_export.jsonl").read_text().splitlines())
    return _replay(np.array([line["metrics"]["time_to_first_token"]["value"] for line in lines]), used)


def explain(work: Path) -> None:
    for conversations, most, tries in ((4, 0.2, 2), (40, 0.1, 1)):
        log = write_log(work / str(conversations), conversations, 40, 4000)
        ours = cost(PREFIXBENCH, "explain", log, "--model", CPU_MODEL, "--format", "json", tries=tries)
        options = f"--model {CPU_MODEL} --format openai --block-size 16 --json".split()
        theirs = cost(_peer("kvlint"), "analyze", log, *options, work / "kvlint.json", tries=tries)
        ratio(f"explain, {40 * conversations:,} requests: time ÷ kvlint's", ours.wall_s, theirs.wall_s, most, "s")
        ratio(
            f"explain, {40 * conversations:,} requests: memory ÷ kvlint's", ours.memory_mb, theirs.memory_mb, 0.25, "MB"
        )


def _trace_rows() -> list[dict[str, object]]:
    """Mooncake's conversation trace if it is at hand, else one of the same size."""
    real = Path(os.environ.get("PREFIXBENCH_SAMPLES", "")) / "mooncake-trace/conversation_trace.jsonl"
    if real.is_file():
        return list(map(json.loads, real.read_text().splitlines()))
    rng, rows, made = Random(0), [], 1
    for number in range(12_000):
        ids = rng.choice(rows[-2000:])["hash_ids"][:-1] if rows and rng.random() < 0.37 else [0]
        ids = [*ids, *range(made, made := made + rng.randint(1, 30))]
        rows.append(
            {"timestamp": 300 * number, "input_length": 512 * len(ids) - 9, "output_length": 300, "hash_ids": ids}
        )
    return rows


def curve(work: Path) -> None:
    trace = work / "trace.jsonl"
    trace.write_text("".join(json.dumps(row | {"block_size": 512}) + "\n" for row in _trace_rows()))
    capacities = ",".join(str(914 << step) for step in range(8))
    ours = cost(PREFIXBENCH, "simulate", trace, "--capacity-blocks", capacities, "--format", "json", tries=5)
    options = """--model qwen3-0.6b --kv-precision bf16_fp16 --policies lru --format json --no-progress
        --budgets-gib 50,100,200,400,800,1600,3200,6400""".split()
    theirs = cost(_peer("kvcache-simulator"), "run", "--trace", trace, *options, "--output", work / "out.json", tries=5)
    ratio("capacity curve: time ÷ kvcache-simulator's", ours.wall_s, theirs.wall_s, 0.5, "s")
