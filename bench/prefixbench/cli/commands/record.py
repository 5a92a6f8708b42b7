"""Log an agent's requests through a loopback proxy, and print its URL."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the OpenAI-compatible server to pass requests on to")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the log to create")
    options.add_port(parser)


def execute(args: Namespace) -> None:
    from prefixbench.core.event_loop import run_loop
    from prefixbench.proxy.server import serve

    url = experiment_of({}, args).config.server.url
    with suppress(KeyboardInterrupt):  # the way to end it
        run_loop(serve(str(url), args.out, args.port))
