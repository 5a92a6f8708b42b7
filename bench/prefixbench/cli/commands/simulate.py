"""Predict a run with a model of the cache, or a trace's hit rate against capacity."""

import argparse
import json
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of, measure_and_report
from prefixbench.core.waiting import waiting

if TYPE_CHECKING:
    from prefixbench.runner.experiment import Experiment


def _capacities(text: str) -> list[int]:
    if not re.fullmatch(r"( ?[1-9]\d{0,17} ?(,|$))+", text):
        raise argparse.ArgumentTypeError("give whole numbers above 0, such as 1000,10000")
    return list(map(int, re.findall(r"\d+", text)))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG|TRACE", help="a config, or a Mooncake-format trace")
    parser.add_argument("--fit", type=Path, metavar="RUN|CHECK", help="take times from this run, or this file of check")
    parser.add_argument("--capacity-blocks", type=_capacities, metavar="N,N,...", help="capacities for a trace")
    options.add_server(parser)
    options.add_model(parser)
    options.add_out(parser)
    options.add_set(parser)
    options.add_dry_run(parser)
    options.add_format(parser)


def execute(args: Namespace) -> None:
    from prefixbench.logs.block_trace import is_trace

    if args.capacity_blocks or is_trace(Path(args.config)):
        from prefixbench.report.curve import print_curve
        from prefixbench.simulator.traces import capacity_curve

        with waiting("Replaying the trace"):
            curve = capacity_curve(args.config, args.capacity_blocks or ())
        print_curve(curve, args.format)
        return

    def load(keys: dict[str, object]) -> "Experiment":
        settings = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
        return experiment_of(args.config, Namespace(**vars(args) | {"set": [*settings, *args.set]}))

    with waiting("Reading the config"):
        from prefixbench.runner.measure import Mode
        from prefixbench.runner.prediction import load_prediction

        experiment = load_prediction(load)
    measure_and_report(experiment, args, Mode(simulated=True, fit=args.fit))
