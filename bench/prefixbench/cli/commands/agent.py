"""Run a live file agent under a strategy."""

from argparse import ArgumentParser, Namespace

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of, measure_and_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--task", default="What does this project do? Read its files to find out.", help="what to ask")
    parser.add_argument("--root-dir", default=".", help="the only folder that the agent can read (the current one)")
    parser.add_argument("--mode", help="any strategy")
    parser.add_argument("--compare", action="store_true", help="run the six modes")
    options.add_server(parser)
    options.add_model(parser)
    options.add_url(parser)
    options.add_out(parser)
    options.add_set(parser)


def execute(args: Namespace) -> None:
    from dataclasses import replace

    from prefixbench.cli.live_view import chosen_strategies, show
    from prefixbench.runner.measure import Mode

    if strategies := chosen_strategies(args.mode, args.compare):
        config = {"workload": {"kind": "agent", "task": args.task, "root_dir": args.root_dir}, "strategies": strategies}
        measure_and_report(replace(experiment_of(config, args), name="agent"), args, Mode(watch=show))
