"""Loads, runs and reports an experiment, for the commands that take a config."""

import gc
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from prefixbench.core.errors import UserError, several
from prefixbench.core.waiting import waiting

if TYPE_CHECKING:
    from prefixbench.runner.experiment import Experiment
    from prefixbench.runner.measure import Mode


def experiment_of(source: str | dict[str, Any], args: Namespace) -> "Experiment":
    from prefixbench.config.yaml_text import parse_yaml
    from prefixbench.runner.experiment import load_experiment

    overrides = {}
    for item in getattr(args, "set", ()):
        key, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"--set {item} has no value: write it like --set workload.turns=10.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    server = {key: getattr(args, key, None) for key in ("engine", "model", "url", "port")}
    given = {f"server.{key}": value for key, value in server.items() if value is not None}
    try:
        return load_experiment(source, overrides | given)
    except UserError as error:
        raise UserError(_in_terms_of_options(str(error), given)) from None


def _in_terms_of_options(message: str, given: dict[str, Any]) -> str:
    """A value from the command line is named as it was typed there, and not by its key in a config."""
    for key, value in given.items():
        name = f"The engine '{value}'" if key == "server.engine" else key.replace("server.", "--")
        message = message.replace(f"In '{key}':", f"{name} cannot be used:")
    return message


def _print_dry_run(experiment: "Experiment", launching: bool) -> None:
    from prefixbench.core.event_loop import run_loop
    from prefixbench.report.dry_run import dry_run_table
    from prefixbench.report.table import print_table, terminal
    from prefixbench.runner.dry_run import dry_run

    with waiting("Counting the tokens"):
        found = run_loop(dry_run(experiment, launching))
    print_table(terminal(), dry_run_table(experiment.name, found))
    if found.refusal:
        raise found.refusal


def measure_and_report(experiment: "Experiment", args: Namespace, mode: "Mode") -> None:
    from prefixbench.core.console import say
    from prefixbench.runner import measure as runner

    if getattr(args, "dry_run", False):
        _print_dry_run(experiment, launching=not (mode.simulated or mode.ray))
        return
    folder = args.out or runner.new_folder(experiment.name)
    try:
        with waiting(f"Preparing {several(len(experiment.arms), 'arm')} in {folder}", is_timed=True):
            runner.measure(experiment, folder, mode)
    except KeyboardInterrupt:
        say(f"Interrupted. What finished is kept: resume with --out {folder}")
        raise
    _report(folder, args)


def _report(folder: Path, args: Namespace) -> NoReturn:
    """Writes the page, prints the verdict, and exits with 1 if an arm did not finish."""
    from prefixbench.core.console import say

    gc.collect()  # the memory of the run's conversations can then serve the report
    with waiting("Writing the report"):
        from prefixbench.analysis.arm_summary import Status
        from prefixbench.report.formats import print_brief, print_reports
        from prefixbench.report.html import write_report

        report = write_report(folder)
    say(f"Report: {folder / 'report.html'}")
    form = getattr(args, "format", "table")
    if form == "table" and args.command != "agent":  # live agents do different work, so only the full tables tell
        print_brief(report, folder)
    else:
        print_reports([report], form)
    sys.exit(any(arm.status not in (Status.OK, Status.SKIPPED) for arm in report.rows))
