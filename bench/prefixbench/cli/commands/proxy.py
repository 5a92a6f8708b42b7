"""Apply a strategy to an agent's live requests through a loopback proxy, and print its URL."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.cli import options
from prefixbench.core.errors import UserError

if TYPE_CHECKING:
    from prefixbench.strategies import StrategySpec


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the OpenAI-compatible server to pass requests on to")
    parser.add_argument("--strategy", required=True, help="such as repair, tokenpilot or reduce+warm_compaction")
    parser.add_argument("--set", action="append", default=[], metavar="OPTION=VALUE", help="an option of the strategy")
    parser.add_argument(
        "--context",
        type=options.number_between(256, 10**8, int),
        metavar="TOKENS",
        help="the tokens that one conversation may use; by default, what the server says",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="a log to create")
    options.add_port(parser)


def _strategy(args: Namespace) -> "StrategySpec":
    from prefixbench.config.yaml_text import parse_yaml
    from prefixbench.strategies import StrategySpec

    chosen = {}
    for item in args.set:
        option, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"--set {item} has no value: write it like --set threshold=0.6.")
        chosen[option.strip()] = parse_yaml(value, f"--set {option}")
    return StrategySpec.parse({args.strategy: chosen})


def execute(args: Namespace) -> None:
    from prefixbench.cli.experiments import experiment_of
    from prefixbench.core.event_loop import run_loop
    from prefixbench.proxy.server import serve

    url = experiment_of({}, Namespace(url=args.url)).config.server.url
    with suppress(KeyboardInterrupt):  # the way to end it
        run_loop(serve(str(url), args.out, args.port, _strategy(args), args.context))
