"""Start a server on loopback with cache counts on, and print its URL."""

from argparse import ArgumentParser, Namespace

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("engine", help="the engine to start, such as llamacpp, vllm or sglang")
    options.add_model(parser)
    options.add_port(parser)
    options.add_set(parser)


def execute(args: Namespace) -> None:
    from prefixbench.core.event_loop import run_loop
    from prefixbench.servers.serve import serve as keep_serving

    run_loop(keep_serving(experiment_of({}, args).config.server))
