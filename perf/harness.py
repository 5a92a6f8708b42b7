"""Inputs, timing and the printed lines of `make perf`."""

import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

from prefixbench.models import CPU_MODEL

PREFIXBENCH = Path(sys.executable).with_name("prefixbench")
TTFT_S = 0.2
missed: list[str] = []
# Neither side is to pay for compiling its Python.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["UV_COMPILE_BYTECODE"] = "1"


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    memory_mb: float  # of the largest process


def cost(*command: object, tries: int = 1) -> Cost:
    """The quickest of several tries. A small parent runs it, since a child inherits its parent's peak memory."""
    meter = (
        "import resource, subprocess, sys, time; began = time.perf_counter();"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    costs = []
    for _ in range(tries):
        result = subprocess.run([sys.executable, "-c", meter, *map(str, command)], capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
        wall_s, cpu_s, peak = map(float, result.stdout.split())
        costs.append(Cost(wall_s, cpu_s, peak / (1e6 if sys.platform == "darwin" else 1e3)))
    return min(costs, key=lambda each: each.wall_s)


def check(what: str, value: float, most: float, detail: str = "") -> None:
    print(f"{what:<52}{value:>9.3g}  (at most {most:g}) {'ok' if value <= most else 'MISSED':<7}{detail}", flush=True)
    if value > most:
        missed.append(what)


def ratio(what: str, ours: float, theirs: float, most: float, unit: str) -> None:
    check(what, ours / theirs, most, f"{ours:.3g} against {theirs:.3g} {unit}")


@contextmanager
def printing_url(*command: object) -> Iterator[str]:
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def clock_server(ttft_s: float = TTFT_S, tokens: int = 32):
    return printing_url(sys.executable, Path(__file__).with_name("clock_server.py"), ttft_s, tokens)


@cache
def _source_code() -> str:
    return "".join(path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def write_log(folder: Path, conversations: int, turns: int, turn_chars: int) -> Path:
    """Append-only conversations on Python's own source: all.jsonl, and the same requests by conversation."""
    rng = Random(os.environ.get("PREFIXBENCH_SEED", "0"))

    def message(role: str, chars: int) -> dict[str, str]:
        start = rng.randrange(len(_source_code()) - chars)
        return {"role": role, "content": _source_code()[start : start + chars]}

    (folder / "conversations").mkdir(parents=True)
    histories = [[first] for first in [message("system", 4000)] * conversations]
    options = {"model": CPU_MODEL, "max_tokens": 32, "stream": True, "stream_options": {"include_usage": True}}
    with (folder / "all.jsonl").open("w") as whole:
        for number, history in list(enumerate(histories)) * turns:
            history.append(message("user", turn_chars))
            whole.write(line := json.dumps(options | {"messages": history}) + "\n")
            with (folder / "conversations" / f"{number:04}.jsonl").open("a") as own:
                own.write(line)
            history.append(message("assistant", 200))
    return folder / "all.jsonl"


def best_time_s(work, tries: int = 3) -> float:
    times = []
    for _ in range(tries):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
