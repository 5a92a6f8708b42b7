"""Loads, runs and reports an experiment, for the commands that take a config."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from prefixbench.cli.closing import close, close_afresh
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
    if args.command == "run" and not mode.ray:  # Ray must see its own process end
        close_afresh(folder)
    if args.command == "agent":  # live agents do different work, so only the full tables tell
        close(folder, "table")
    form = getattr(args, "format", "table")
    close(folder, None if form == "table" else form)
