"""The options that several commands share."""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

from prefixbench.core.engine_names import ANY_ENGINE, ENGINE_NAMES

_NAMED_ENGINES = [name for name in ENGINE_NAMES if name != ANY_ENGINE]
ENGINES = f"{', '.join(_NAMED_ENGINES[:-1])} or {_NAMED_ENGINES[-1]}"
FORMATS = ("table", "json", "csv", "markdown", "html")


def number_between(low: float, high: float, kind: type[float] | type[int] = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"give a number from {low:g} to {high:g}")
        return value

    return number


def add_server(parser: ArgumentParser) -> None:
    parser.add_argument("--server", dest="engine", help=ENGINES)


def add_model(parser: ArgumentParser) -> None:
    generated = "weightless, weightless-window or weightless-recurrent"
    parser.add_argument("--model", help=f"a Hub id, a local folder or GGUF file, {generated}")


def add_url(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="attach to this OpenAI-compatible server instead of launching one")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder; the same one again resumes")


def add_set(parser: ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show arms, requests and tokens, and stop")


def add_port(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=number_between(1, 65535, int), help="by default, a free one")


def add_format(parser: ArgumentParser, formats: tuple[str, ...] = FORMATS) -> None:
    parser.add_argument("--format", type=str.lower, choices=formats, default="table")
