"""Replay conversations under each strategy, and report."""

from argparse import ArgumentParser, Namespace

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of, measure_and_report
from prefixbench.core.waiting import waiting


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file, or the name of a shipped config such as six-modes")
    parser.add_argument("--ray", nargs="?", const="auto", metavar="ADDRESS", help="run each server on a Ray cluster")
    options.add_server(parser)
    options.add_model(parser)
    options.add_url(parser)
    options.add_out(parser)
    options.add_set(parser)
    options.add_dry_run(parser)


def execute(args: Namespace) -> None:
    with waiting("Reading the config"):
        from prefixbench.runner.measure import Mode

        experiment = experiment_of(args.config, args)
    measure_and_report(experiment, args, Mode(ray=args.ray))
