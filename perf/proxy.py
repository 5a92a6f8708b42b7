"""`prefixbench proxy` with `repair`: its delay and memory beside Headroom's, and its behaviour under load."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import aiohttp
import psutil

from harness import check, clock_server, ratio, write_log
from prefixbench.core.ports import free_port
from prefixbench.engines.install import python_env

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from real_agents import can_isolate, on_loopback_alone

HEADROOM = "headroom-ai[proxy]==0.42.0"
HEADROOM_ENV = {"HEADROOM_TELEMETRY": "off", "HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
HEADROOM_FLAGS = "--host 127.0.0.1 --no-rate-limit --no-cache --no-subscription-tracking".split()
REPLY_TOKENS = 2
REPLY = {"role": "assistant", "content": " word" * REPLY_TOKENS}  # what the clock server says
STRATEGY = "repair"


def _answers(url: str) -> bool:
    try:
        with urlopen(f"{url}/v1/models", timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def _running(command: list[object], env: dict[str, str]) -> Iterator[tuple[str, psutil.Process]]:
    """Starts a proxy on a free port, and gives its URL and its process."""
    port = free_port()
    url, arguments = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)]
    with psutil.Popen(arguments, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while not _answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start.")
                time.sleep(0.1)
            yield url, process
        finally:
            process.terminate()


def _ours(server: str, *options: object):
    command = [sys.executable, "-m", "prefixbench", "proxy", "--url", server, "--strategy", STRATEGY]
    return _running([*command, "--context", 1_000_000, *options], dict(os.environ))


def _memory_mb(process: psutil.Process) -> float:
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 1e6


def _body(messages: list[dict[str, str]], turn: int) -> bytes:
    """The system prompt begins with a clock, so that every turn but the first has something to repair."""
    system = {"role": "system", "content": f"Current time: 10:{turn:02}:00\n{messages[0]['content']}"}
    history = [REPLY if message["role"] == "assistant" else message for message in messages[1:]]
    return json.dumps({"model": "clock", "messages": [system, *history], "stream": True}).encode()


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> tuple[float, bool]:
    """Gives the TTFT in milliseconds, and whether the whole reply came."""
    headers = {"Content-Type": "application/json", "Authorization": "Bearer dummy"}
    began, ttft_ms, data = time.perf_counter(), 0.0, b""
    async with session.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
        async for piece in response.content.iter_any():
            data += piece
            if not ttft_ms and b" word" in data:
                ttft_ms = 1000 * (time.perf_counter() - began)
    return ttft_ms, data.count(b" word") == REPLY_TOKENS and b"[DONE]" in data


async def _median_ttfts_ms(urls: list[str], bodies: list[bytes]) -> list[float]:
    """Each request takes all the ways in turn, so that a drifting machine slows them alike."""
    times: list[list[float]] = [[] for _ in urls]
    async with aiohttp.ClientSession() as session:
        for body in bodies:
            for url, own_times in zip(urls, times, strict=True):
                ttft_ms, is_whole = await _ask(session, url, body)
                assert is_whole, url
                own_times.append(ttft_ms)
                await asyncio.sleep(0.01)  # for what a proxy does after the reply
    return list(map(median, times))


def _side_by_side(headroom: Path, work: Path) -> tuple[list[float], list[float]]:
    """Gives the delay in milliseconds and the memory in MB, each first ours and then Headroom's."""
    requests = [json.loads(line)["messages"] for line in write_log(work / "log", 6, 20, 19_000).open()]
    bodies = [_body(messages, len(messages) // 2) for messages in requests]
    (work / "home").mkdir()
    env = {"HOME": str(work / "home"), "PATH": "/usr/bin:/bin", **HEADROOM_ENV}
    with (
        clock_server(0.02, REPLY_TOKENS) as server,
        _ours(server) as (our_url, ours),
        _running([headroom, "proxy", "--openai-api-url", server, *HEADROOM_FLAGS], env) as (their_url, theirs),
    ):
        direct_ms, *proxied_ms = asyncio.run(_median_ttfts_ms([server, our_url, their_url], bodies))
        return [each - direct_ms for each in proxied_ms], [_memory_mb(ours), _memory_mb(theirs)]


def proxy_delay(work: Path) -> None:
    """6 conversations of 20 turns, with requests of up to 400 KB."""
    if not can_isolate():
        sys.exit("Headroom is run only in a network namespace, which needs Linux and unshare.")
    headroom = python_env("headroom", [HEADROOM]).with_name("headroom")
    delays_ms, memories_mb = on_loopback_alone(_side_by_side, headroom, work)
    ratio("proxy: added median TTFT ÷ Headroom's", *delays_ms, 0.2, "ms")
    ratio("proxy: memory ÷ Headroom's", *memories_mb, 1 / 3, "MB")


async def _converse(url: str, numbers: range, at_once: int) -> int:
    """Holds a conversation of two turns for each number, and gives how many replies were not whole."""
    waiting = iter(numbers)

    async def agent(session: aiohttp.ClientSession) -> int:
        lost = 0
        for number in waiting:
            messages = [{"role": "system", "content": "Follow the rules.\n" * 100}]
            for turn in range(2):
                messages.append({"role": "user", "content": f"Task {number}, step {turn}. " * 40})
                lost += not (await _ask(session, url, _body(messages, turn)))[1]
                messages.append(REPLY)
        return lost

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(agent(session) for _ in range(at_once))))


def _unrepaired(log: Path, conversations: int) -> int:
    """Counts the requests that the log lacks, and the second turns that lost their prefix or hold another's task."""
    lines = repaired = 0
    for line in map(json.loads, log.open()):
        lines += 1
        if line["client_request"]:
            went, came = line["request"]["messages"], line["client_request"]["messages"]
            repaired += "10:00:00" in went[0]["content"] and went[1] == came[1]
    return 2 * conversations - lines + conversations - repaired


def proxy_load(work: Path) -> None:
    with clock_server(1, REPLY_TOKENS) as server, _ours(server, "--out", work / "streams") as (url, _):
        lost = asyncio.run(_converse(url, range(200), at_once=200))
    check("proxy, 200 streams at once: lost or unrepaired", lost + _unrepaired(work / "streams", 200), 0)
    with clock_server(0, REPLY_TOKENS) as server, _ours(server, "--out", work / "many") as (url, process):
        lost = asyncio.run(_converse(url, range(5000), at_once=16))
        halfway_mb = _memory_mb(process)
        lost += asyncio.run(_converse(url, range(5000, 10_000), at_once=16))
        ratio("proxy, 10,000 conversations: memory ÷ that at 5,000", _memory_mb(process), halfway_mb, 1.1, "MB")
    check("proxy, 10,000 conversations: lost or unrepaired", lost + _unrepaired(work / "many", 10_000), 0)
