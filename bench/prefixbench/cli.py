"""The commands. Each imports what it needs, so that it starts quickly."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefixbench.arguments import parser
from prefixbench.errors import RunError, UserError, printable

if TYPE_CHECKING:
    from prefixbench.experiment import Experiment
    from prefixbench.runner import Mode


def _experiment(source: str | dict[str, Any], args: Namespace) -> "Experiment":
    from prefixbench.experiment import load_experiment, parse_yaml

    overrides = {}
    for item in getattr(args, "set", ()):
        key, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"--set {item} has no value: write it like --set workload.turns=10.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    server = {key: getattr(args, key, None) for key in ("engine", "model", "url", "port")}
    return load_experiment(source, overrides | {f"server.{key}": v for key, v in server.items() if v is not None})


def _plan(experiment: "Experiment", launching: bool) -> None:
    from prefixbench.dry_run import dry_run
    from prefixbench.loop import run_loop
    from prefixbench.report.table import print_table, terminal

    table, refusal = run_loop(dry_run(experiment, launching))
    print_table(terminal(), table)
    if refusal:
        raise refusal


def _measure(experiment: "Experiment", args: Namespace, mode: "Mode") -> None:
    from prefixbench import runner
    from prefixbench.console import say

    if getattr(args, "dry_run", False):
        _plan(experiment, launching=not (mode.simulated or mode.ray))
        return
    folder = args.out or runner.new_folder(experiment.name)
    try:
        runner.measure(experiment, folder, mode)
    except KeyboardInterrupt:
        say(f"Interrupted. What finished is kept: resume with --out {folder}")
        raise
    from prefixbench.report.formats import print_reports
    from prefixbench.report.html import write_report

    written = write_report(folder)
    print_reports([written], getattr(args, "format", "table"))
    say(f"\nReport: {folder / 'report.html'}")
    sys.exit(any(row["status"] not in ("ok", "skipped") for row in written.rows))


def run(args: Namespace) -> None:
    from prefixbench.runner import Mode

    _measure(_experiment(args.config, args), args, Mode(ray=args.ray))


def report(args: Namespace) -> None:
    from prefixbench.report.content import reports
    from prefixbench.report.formats import print_reports

    found = reports(args.paths, args.cache_price_ratio, args.prices, args.text)
    comparison, gated = found[-1].comparison, args.fail_over is not None
    if gated and not comparison:
        raise UserError("--fail-over compares two run folders that have arms of the same name: give the earlier first.")
    print_reports(found, args.format)
    if gated and comparison and (worse := comparison.regressions(args.fail_over)):
        raise RunError(f"Worse than before: {'; '.join(worse)}.")


def explain(args: Namespace) -> None:
    from prefixbench.misses.explanation import explain as explained
    from prefixbench.report.ledger_tables import print_explanation

    explanation = explained(args.path, args.model, args.chat_template, args.engine)
    print_explanation(explanation, args.format)
    if args.fail_under is not None and (failures := explanation.failures(args.fail_under)):
        raise RunError(" ".join(failures))


def simulate(args: Namespace) -> None:
    from prefixbench.logs.block_trace import is_trace

    if args.capacity_blocks or is_trace(Path(args.config)):
        from prefixbench.report.curve import print_curve
        from prefixbench.simulator.traces import capacity_curve

        print_curve(capacity_curve(args.config, args.capacity_blocks or ()), args.format)
        return
    from prefixbench.runner import Mode

    _measure(_experiment(args.config, args), args, Mode(simulated=True, fit=args.fit))


def agent(args: Namespace) -> None:
    from dataclasses import replace

    from prefixbench.live_view import chosen_strategies, show
    from prefixbench.runner import Mode

    if strategies := chosen_strategies(args.mode, args.compare):
        config = {"workload": {"kind": "agent", "task": args.task, "root_dir": args.root_dir}, "strategies": strategies}
        _measure(replace(_experiment(config, args), name="agent"), args, Mode(watch=show))


def record(args: Namespace) -> None:
    from prefixbench.loop import run_loop
    from prefixbench.proxy.recorder import record as keep_recording

    url = _experiment({}, args).config.server.url
    with suppress(KeyboardInterrupt):  # the way to end it
        run_loop(keep_recording(str(url), args.out, args.port))


def serve(args: Namespace) -> None:
    from prefixbench.loop import run_loop
    from prefixbench.serve import serve as keep_serving

    run_loop(keep_serving(_experiment({}, args).config.server))


def schema(args: Namespace) -> None:
    import json

    from prefixbench.config import json_schema

    print(json.dumps(json_schema(), indent=1))


COMMANDS = {command.__name__: command for command in (run, report, explain, simulate, agent, record, serve, schema)}


def _prepare_stdout() -> None:
    """Puts a buffer before a raw stdout, as PYTHONUNBUFFERED makes it: one raw write may take only part of a text."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):
        return
    if isinstance(stdout.buffer, io.RawIOBase):
        buffered = io.BufferedWriter(io.FileIO(stdout.fileno(), "w", closefd=False))
        sys.stdout = stdout = io.TextIOWrapper(buffered, stdout.encoding, line_buffering=True)
    stdout.reconfigure(errors="replace")
    with suppress(OSError):  # a stream in memory has no descriptor
        os.set_blocking(stdout.fileno(), True)


def main() -> None:
    gc.set_threshold(100_000)  # collections would otherwise slow imports, and pause the timing of requests
    # A script that starts a command with `&` makes it ignore SIGINT, and SIGTERM ends it by way of SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    _prepare_stdout()
    try:
        args = parser().parse_args(sys.argv[1:] or ["--help"])
        try:
            COMMANDS[args.command](args)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        sys.exit(1)
    except (UserError, RunError, OSError) as error:
        print(printable(f"prefixbench: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
