"""Print the tables of finished or interrupted runs."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from prefixbench.cli import options
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.waiting import waiting


def _prices(text: str) -> tuple[float, ...]:
    if not re.fullmatch(r"(\d*\.?\d+, ?){2}\d*\.?\d+", text):
        raise argparse.ArgumentTypeError("give three numbers, for cached, uncached and output tokens: 0.075,0.75,4.5")
    return tuple(map(float, text.split(",")))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, help="run folders, or the KV cache demo's files; two runs are compared"
    )
    parser.add_argument(
        "--cache-price-ratio",
        type=options.number_between(0, 1),
        default=0.1,
        metavar="R",
        help="price of a cached token (0.1)",
    )
    parser.add_argument(
        "--prices", type=_prices, default=(), help="per million cached, uncached and output tokens (0.075,0.75,4.5)"
    )
    parser.add_argument(
        "--text", action=argparse.BooleanOptionalAction, help="quote prompts in HTML; by default, only generated ones"
    )
    parser.add_argument(
        "--fail-over",
        type=options.number_between(0, 1e6),
        metavar="PERCENT",
        help="exit 1 if the second run is this much worse",
    )
    options.add_format(parser)


def execute(args: Namespace) -> None:
    with waiting("Reading the runs"):
        from prefixbench.report.content import reports
        from prefixbench.report.formats import print_reports

        found = reports(args.paths, args.cache_price_ratio, args.prices, args.text)
    comparison, gated = found[-1].comparison, args.fail_over is not None
    if gated and not comparison:
        raise UserError("--fail-over compares two run folders that have arms of the same name: give the earlier first.")
    print_reports(found, args.format)
    if gated and comparison and (worse := comparison.regressions(args.fail_over)):
        raise RunError(f"Worse than before: {'; '.join(worse)}.")
