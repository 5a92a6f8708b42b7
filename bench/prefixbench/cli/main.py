"""The entry point of the command line."""

import sys

from prefixbench.cli.arguments import parser
from prefixbench.cli.process import run_as_process


def _execute() -> None:
    args = parser().parse_args(sys.argv[1:] or ["--help"])
    args.execute(args)


def main() -> None:
    run_as_process(_execute)
