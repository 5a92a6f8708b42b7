"""Say how many agents a card holds, and with which flags."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.cli import options
from prefixbench.cli.experiments import experiment_of
from prefixbench.core.waiting import waiting

if TYPE_CHECKING:
    from prefixbench.runner.experiment import Experiment


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="LOG|CONFIG", help="a log (a file, a folder or a glob), or a config")
    parser.add_argument("--server", dest="engine", help="vllm, sglang or llamacpp")
    options.add_model(parser)
    parser.add_argument(
        "--memory-gb",
        type=options.number_between(0.001, 100_000),
        required=True,
        metavar="N",
        help="the memory of one card, as it is sold",
    )
    parser.add_argument(
        "--host-memory-gb",
        type=options.number_between(0, 100_000),
        metavar="N",
        help="the host memory that a second tier of the cache may take; by default 8 beside a card",
    )
    parser.add_argument(
        "--agents", type=options.number_between(1, 1024, int), metavar="N", help="also find the least memory for these"
    )
    parser.add_argument("--fit", type=Path, metavar="RUN|CHECK", help="take times from this run, or this file of check")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for the page, the figure and the config")
    options.add_set(parser)
    options.add_format(parser, ("table", "json", "html"))


def execute(args: Namespace) -> None:
    with waiting("Getting ready to plan"):
        from prefixbench.core.console import say
        from prefixbench.planner.advice import make_plan
        from prefixbench.planner.question import config_of
        from prefixbench.report.plan_files import CONFIG_FILE, PAGE_FILE, write_plan
        from prefixbench.report.plan_tables import print_plan
        from prefixbench.runner.measure import new_folder

    def load(keys: dict[str, object]) -> "Experiment":
        settings = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
        return experiment_of(config_of(args.source), Namespace(**vars(args) | {"set": [*settings, *args.set]}))

    plan = make_plan(load, args.memory_gb, args.agents, args.host_memory_gb, args.fit)
    if args.format != "html":
        print_plan(plan, args.format)
    folder = args.out or new_folder("plan")
    write_plan(plan, folder)
    if args.format == "html":
        print((folder / PAGE_FILE).read_text(encoding="utf-8"))
    config = shlex.quote(str(folder / CONFIG_FILE))
    say(f"Page: {folder / PAGE_FILE}\nCheck it on the real server: prefixbench run {config}")
