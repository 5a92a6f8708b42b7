"""Targets that need no peer."""

import asyncio
import json
import math
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil

import prefixbench
from harness import PREFIXBENCH, TTFT_S, best_time_s, check, clock_server, cost, printing_url, ratio, write_log
from prefixbench import Host, Reply, Request, make_strategy
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import user
from prefixbench.core.writer import Writer
from prefixbench.strategies import COMBINATIONS, STRATEGIES
from prefixbench.strategies.reducers import reduced
from prefixbench.wire.client import Client
from prefixbench.workloads import Tasks
from prefixbench.workloads.tool_output import CATEGORIES


def start(work: Path) -> None:
    check("--help (s)", cost(PREFIXBENCH, "--help", tries=5).wall_s, 0.3)


async def _median_ttft_ms(url: str) -> float:
    client, body = Client(url, 10), {"messages": [user("word " * 8000)], "stream": True}
    times = [(await client.chat(body)).ttft_s for _ in range(40)]
    await client.close()
    return 1000 * median(times)


def record(work: Path) -> None:
    with (
        clock_server(tokens=2) as url,
        printing_url(PREFIXBENCH, "record", "--url", url, "--out", work / "log") as proxy,
    ):
        direct_ms, proxied_ms = (asyncio.run(_median_ttft_ms(each)) for each in (url, proxy))
    check("serial requests: median TTFT error (ms)", direct_ms - 1000 * TTFT_S, 3)
    check("record: added to median TTFT (ms)", proxied_ms - direct_ms, 2)


async def _turn_ms(name: str, conversation) -> float:
    """The median over the last 30 turns. The context is so large that nothing is compacted away."""
    strategy, host, history, times = make_strategy(name), Host(1_000_000), list(conversation.system), []
    for turn in conversation.turns:
        history += turn.inputs
        request, began = Request(list(history), conversation.tools), time.perf_counter()
        strategy.observe(await strategy.prepare(request, host), Reply(turn.reply))
        times.append(time.perf_counter() - began)
        history.append(turn.reply)
    assert request_tokens(request) > 100_000
    return 1000 * median(times[-30:])


def strategies(work: Path) -> None:
    (conversation,) = Tasks(conversations=1, tasks=65, result_tokens=800, host="per_conversation").build()
    times_ms = {name: asyncio.run(_turn_ms(name, conversation)) for name in (*STRATEGIES, *COMBINATIONS)}
    slowest = max(times_ms, key=times_ms.get)
    check("a strategy's turn at 100,000 tokens (ms)", times_ms[slowest], 5, f"the slowest is {slowest}")
    growth = {}
    for kind, category in CATEGORIES.items():
        small, large = (category.output(Writer(1), tokens, 0.7, "x") for tokens in (50_000, 500_000))
        growth[kind] = best_time_s(partial(reduced, large, 1200)) / best_time_s(partial(reduced, small, 1200))
    check(
        "reduction: time at 10 times the input", max(growth.values()), 15, f"the worst is {max(growth, key=growth.get)}"
    )


def logs(work: Path) -> None:
    read = "import sys; from prefixbench.workloads import Logged; Logged(path=sys.argv[1]).build()"
    paths = [write_log(work / str(count), count, 60, 4000) for count in (12, 120)]
    small, large = (cost(sys.executable, "-c", read, path) for path in paths)
    gigabytes, distinct_mb = paths[1].stat().st_size / 1e9, 120 * 60 * 4200 / 1e6
    ratio(f"a log of {gigabytes:.1f} GB: time ÷ that of a tenth", large.wall_s, small.wall_s, 11, "s")
    ratio("its extra memory ÷ its distinct text", large.memory_mb - small.memory_mb, 0.9 * distinct_mb, 4, "MB")


def repeated_messages(work: Path) -> None:
    """One conversation of like short messages under a clock, which is the worst case for matching messages."""
    costs, sizes = [], []
    for turns in (600, 2000):
        path, history = work / f"{turns}.jsonl", []
        with path.open("w") as file:
            for turn in range(turns):
                history.append(user("Go on."))
                clock = {"role": "system", "content": f"You help. Time: 10:{turn // 60:02}:{turn % 60:02}"}
                file.write(json.dumps({"messages": [clock, *history]}) + "\n")
                history.append({"role": "assistant", "content": "Done."})
        costs.append(cost(PREFIXBENCH, "explain", path, "--format", "json").wall_s)
        sizes.append(path.stat().st_size)
    growth = costs[1] / costs[0] / (sizes[1] / sizes[0])
    check("explain, 2,000 like turns: s/byte ÷ that at 600", growth, 1.1, f"{costs[1]:.1f} against {costs[0]:.1f} s")


def load(work: Path) -> None:
    """512 conversations at once, 100,000 requests in all."""
    workload = {"conversations": 10_000, "turns": 10, "result_tokens": 40}
    with clock_server(ttft_s=0.5, tokens=2) as url:
        config = {"server": {"url": url}, "workload": workload, "load": {"concurrency": 512}}
        (work / "c.yaml").write_text(json.dumps(config))
        process = subprocess.Popen(
            [PREFIXBENCH, "run", work / "c.yaml", "--out", work / "run"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        samples_mb, requests = [], work / "run/requests.jsonl"
        while process.poll() is None and not (work / "run/arms.jsonl").exists():
            if requests.exists() and requests.stat().st_size:
                samples_mb.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            time.sleep(0.5)
        process.wait()
    row = prefixbench.load(work / "run").summary().iloc[0]
    detail = f"{row.turns_per_s:.0f} a second, median TTFT error {1000 * (row.ttft_p50_s - 0.5):.1f} ms"
    detail += ", marked as client-bound" if row.client_bound else ""
    check("512 at once: requests lost of 100,000", 100_000 - row.turns, 0, detail)
    ratio("memory at the end ÷ after a tenth", samples_mb[-2], samples_mb[len(samples_mb) // 10], 1.1, "MB")


def report(work: Path) -> None:
    """On 100,000 requests with their ledger: a simulated run's lines, repeated as further repeats."""
    folder = prefixbench.simulate("overview", work / "run", {"server.model": "weightless", "server.device": "cpu"})
    repeats = math.ceil(100_000 / len(prefixbench.load(folder).requests))
    for path in folder.glob("*.jsonl"):
        lines = [json.loads(line.replace('"ttft_s":null', '"ttft_s":0.1')) for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(line | {"repeat": n}) + "\n" for n in range(repeats) for line in lines))
    meta = json.loads((folder / "run.json").read_text())
    meta["config"]["repeats"] = repeats
    (folder / "run.json").write_text(json.dumps(meta))
    assert set(prefixbench.load(folder).summary().status) == {"ok"}
    check("report on 100,000 requests, as HTML (s)", cost(PREFIXBENCH, "report", folder, "--format", "html").wall_s, 10)
    check("its size (MB)", len(subprocess.check_output([PREFIXBENCH, "report", folder, "--format", "html"])) / 1e6, 5)
