"""The command line's grammar. A richer parser than argparse would take longer to load than some commands to run."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from prefixbench.errors import UserError

ENGINES = "llamacpp, vllm, sglang, llama-cpp-python or mlx"
FORMATS = ("table", "json", "csv", "markdown", "html")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _number(low: float, high: float, kind: type[float] | type[int] = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"give a number from {low:g} to {high:g}")
        return value

    return number


def _prices(text: str) -> tuple[float, ...]:
    if not re.fullmatch(r"(\d*\.?\d+, ?){2}\d*\.?\d+", text):
        raise argparse.ArgumentTypeError("give three numbers, for cached, uncached and output tokens: 0.075,0.75,4.5")
    return tuple(map(float, text.split(",")))


def _capacities(text: str) -> list[int]:
    if not re.fullmatch(r"( ?[1-9]\d{0,17} ?(,|$))+", text):
        raise argparse.ArgumentTypeError("give whole numbers above 0, such as 1000,10000")
    return list(map(int, re.findall(r"\d+", text)))


def parser() -> argparse.ArgumentParser:
    top = _Parser("prefixbench", description="Measures how agent context strategies use an LLM server's prefix cache.")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, shared: str = "", formats: tuple[str, ...] = ()) -> Callable[..., object]:
        add = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False).add_argument
        options: dict[str, Callable[[], object]] = {
            "server": lambda: add("--server", dest="engine", help=ENGINES),
            "model": lambda: add("--model", help="a Hub id, a local folder or GGUF file, or weightless"),
            "url": lambda: add("--url", help="attach to this OpenAI-compatible server instead of launching one"),
            "out": lambda: add("--out", type=Path, metavar="DIR", help="the run folder; the same one again resumes"),
            "set": lambda: add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key"),
            "dry-run": lambda: add("--dry-run", action="store_true", help="show arms, requests and tokens, and stop"),
            "port": lambda: add("--port", type=_number(1, 65535, int), help="by default, a free one"),
        }
        for option in shared.split():
            options[option]()
        if formats:
            add("--format", type=str.lower, choices=formats, default="table")
        return add

    add = command("run", "Replay conversations under each strategy, and report.", "server model url out set dry-run")
    add("config", help="a YAML file, or the name of a shipped config such as six-modes")
    add("--ray", nargs="?", const="auto", metavar="ADDRESS", help="run each server on a Ray cluster")

    add = command("report", "Print the tables of finished or interrupted runs.", formats=FORMATS)
    add("paths", nargs="+", type=Path, help="run folders, or the KV cache demo's files; two runs are compared")
    add("--cache-price-ratio", type=_number(0, 1), default=0.1, metavar="R", help="price of a cached token (0.1)")
    add("--prices", type=_prices, default=(), help="per million cached, uncached and output tokens (0.075,0.75,4.5)")
    add("--text", action=argparse.BooleanOptionalAction, help="quote prompts in HTML; by default, only generated ones")
    add("--fail-over", type=_number(0, 1e6), metavar="PERCENT", help="exit 1 if the second run is this much worse")

    add = command("explain", "Say where each uncached token went, and what to change.", formats=FORMATS[:3])
    add("path", help="a run folder, or a log: a file, a folder or a glob")
    add("--model", help="count with this model's tokenizer and template")
    add("--server", dest="engine", help=f"the engine that answered, for a log that does not say: {ENGINES}")
    add("--chat-template", metavar="FILE", help="ask what would be reusable with this Jinja template")
    add("--fail-under", type=_number(0, 100), metavar="PERCENT", help="exit 1 if less of what was sent is reusable")

    purpose = "Predict a run with a model of the cache, or a trace's hit rate against capacity."
    add = command("simulate", purpose, "server model out set dry-run", FORMATS)
    add("config", metavar="CONFIG|TRACE", help="a config, or a Mooncake-format trace")
    add("--fit", type=Path, metavar="RUN", help="take times from this measured run")
    add("--capacity-blocks", type=_capacities, metavar="N,N,...", help="capacities for a trace")

    add = command("agent", "Run a live file agent under a strategy.", "server model url out set")
    add("--task", default="What does this project do? Read its files to find out.", help="what to ask")
    add("--root-dir", default=".", help="the only folder that the agent can read (the current one)")
    add("--mode", help="any strategy")
    add("--compare", action="store_true", help="run the six modes")

    add = command("record", "Log an agent's requests through a loopback proxy, and print its URL.", "port")
    add("--url", required=True, help="the OpenAI-compatible server to pass requests on to")
    add("--out", required=True, type=Path, metavar="FILE", help="the log to create")

    add = command("serve", "Start a server on loopback with cache counts on, and print its URL.", "model port set")
    add("engine", help=ENGINES)

    command("schema", "Print the JSON schema of configs, for editors.")
    return top
