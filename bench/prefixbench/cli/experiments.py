"""What the commands that take a config share."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from prefixbench.core.errors import UserError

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
    return load_experiment(source, overrides | {f"server.{key}": v for key, v in server.items() if v is not None})


def _print_dry_run(experiment: "Experiment", launching: bool) -> None:
    from prefixbench.core.event_loop import run_loop
    from prefixbench.report.dry_run import dry_run_table
    from prefixbench.report.table import print_table, terminal
    from prefixbench.runner.dry_run import dry_run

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
        runner.measure(experiment, folder, mode)
    except KeyboardInterrupt:
        say(f"Interrupted. What finished is kept: resume with --out {folder}")
        raise
    from prefixbench.analysis.arm_summary import Status
    from prefixbench.report.formats import print_reports
    from prefixbench.report.html import write_report

    written = write_report(folder)
    print_reports([written], getattr(args, "format", "table"))
    say(f"\nReport: {folder / 'report.html'}")
    sys.exit(any(row.status not in (Status.OK, Status.SKIPPED) for row in written.rows))
