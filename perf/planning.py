"""The speed of `simulate` and `plan`, in CPU time, and how well fitted times predict published ones."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from harness import PREFIXBENCH, check, cost, write_log
from prefixbench.models import find_model

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from published_timings import gpu_run, held_out_length_errors, later_ttft_error, serial_series

SAMPLES = os.environ.get("PREFIXBENCH_SAMPLES")
LLAMA_8B = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def simulate(work: Path) -> None:
    """Takes the CPU time that a larger run adds to a small one, so that the start and the figures cancel out."""
    sweep = {"server.cache_tokens": [4096, 8192, 16384], "load.concurrency": [1, 2, 4, 8, 12, 16]}
    for name, cases, counts in (("a sweep of 18 arms", sweep, (16, 96)), ("one arm", {}, (16, 736))):
        cpu_s, requests = [], []
        for count in counts:
            config = {"server": {"engine": "vllm", "model": "weightless", "context": 4096}, "sweep": cases}
            config |= {"workload": {"conversations": count, "turns": 7}, "strategies": ["correct"]}
            config["load"] = {"concurrency": 16, "one_at_a_time": True}
            (work / "c.yaml").write_text(json.dumps(config))
            folder = work / f"{len(cases)}-{count}"
            cpu_s.append(cost(PREFIXBENCH, "simulate", work / "c.yaml", "--out", folder).cpu_s)
            requests.append(len((folder / "requests.jsonl").read_text().splitlines()))
        per_s = (requests[1] - requests[0]) / (cpu_s[1] - cpu_s[0])
        check(f"simulate, {name}: CPU ms a request", 1000 / per_s, 0.2, f"{per_s:,.0f} a CPU-second")


def plan(work: Path) -> None:
    """On MLPerf's agent logs, or without the samples on three generated conversations of their size."""
    log = Path(SAMPLES, "mlperf-agentic") if SAMPLES else write_log(work / "log", 3, 30, 2200)
    model = work / "model"
    shutil.copytree(find_model("weightless").path, model, ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "config.json").write_text(json.dumps(LLAMA_8B | {"max_position_embeddings": 131072}))
    for engine in ("vllm", "sglang", "llamacpp"):
        options = ["--server", engine, "--model", model, "--memory-gb", 32, "--agents", 12, "--out", work / engine]
        used = cost(PREFIXBENCH, "plan", log, *options)
        check(f"plan for {engine}, {log.name} (CPU s)", used.cpu_s, 30, f"{used.memory_mb:.0f} MB")


def fit(work: Path) -> None:
    if not SAMPLES:
        print("fit: skipped, as PREFIXBENCH_SAMPLES is not set")
        return
    for meta in sorted(Path(SAMPLES).glob("timings/llmservingsim/*/meta.json")):
        began_s = time.process_time()
        error = later_ttft_error(gpu_run(meta.parent))
        check(f"fit, {meta.parent.name}: TTFT error (%)", 100 * abs(error), 8, f"{error:+.1%}")
        check("its time (CPU s)", time.process_time() - began_s, 3)
    errors = held_out_length_errors(serial_series(Path(SAMPLES, "timings/stillwarm/blockA2_supervised.csv")))
    each = " ".join(f"{error:+.1%}" for error in errors.values())
    check("fit, serial TTFT at the worst held-out length (%)", 100 * max(map(abs, errors.values())), 10, each)
