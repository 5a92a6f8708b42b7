"""The command line. Each command imports what it needs, so that --help is quick."""

import re
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from prefixbench.errors import RunError, UserError

app = typer.Typer(
    help="Measures how agent context strategies use the prefix cache of an LLM server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    html = "html"


Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as six-modes.")]
Engine = Annotated[str | None, typer.Option(help="llamacpp, vllm, sglang, llama-cpp-python or mlx.")]
Model = Annotated[str | None, typer.Option(help="A Hub id, a local folder or GGUF file, or weightless.")]
Url = Annotated[str | None, typer.Option(help="Attach to this OpenAI-compatible server instead of launching one.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. The same one again resumes. [default: runs/...]")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a config key.")]


def _overrides(sets: list[str] | None, **server: object) -> dict[str, Any]:
    from prefixbench.experiment import parse_yaml

    overrides = {}
    for item in sets or ():
        key, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"--set {item} has no value: write it like --set workload.turns=10.")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}")
    return overrides | {f"server.{key}": value for key, value in server.items() if value is not None}


@app.command()
def run(
    config: Config,
    server: Engine = None,
    model: Model = None,
    url: Url = None,
    out: Out = None,
    sets: Sets = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show arms, requests and tokens. Start nothing.")] = False,
) -> None:
    """Replay conversations under each strategy, and report."""
    from prefixbench import runner
    from prefixbench.console import say
    from prefixbench.experiment import load_experiment

    experiment = load_experiment(config, _overrides(sets, engine=server, model=model, url=url))
    if dry_run:
        from prefixbench.dry_run import dry_run as plan
        from prefixbench.report.table import print_table, terminal

        table, refusal = runner.run_loop(plan(experiment))
        print_table(terminal(), table)
        if refusal:
            raise refusal
        return
    folder = out or runner.new_folder(experiment.name)
    try:
        runner.measure(experiment, folder)
    except KeyboardInterrupt:
        say(f"Interrupted. What finished is kept: resume with --out {folder}")
        raise
    _finish(folder)


def _finish(folder: Path) -> None:
    from prefixbench.console import say
    from prefixbench.report.formats import print_reports
    from prefixbench.report.html import write_report

    written = write_report(folder)
    print_reports([written], "table")
    say(f"\nReport: {folder / 'report.html'}")
    raise typer.Exit(any(row["status"] not in ("ok", "skipped") for row in written.rows))


@app.command()
def report(
    paths: Annotated[list[Path], typer.Argument(help="Run folders, or result files of the KV cache demo.")],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
    cache_price_ratio: Annotated[float, typer.Option(help="Price of a cached token; an uncached one costs 1.")] = 0.1,
    prices: Annotated[str, typer.Option(help="Per million cached, uncached and output tokens.")] = "0.075,0.75,4.5",
) -> None:
    """Print the tables of finished or interrupted runs."""
    from prefixbench.report.content import reports
    from prefixbench.report.formats import print_reports

    if not 0 <= cache_price_ratio <= 1:
        raise UserError("--cache-price-ratio is a share of the full price: give a number from 0 to 1.")
    if not re.fullmatch(r"(\d*\.?\d+, ?){2}\d*\.?\d+", prices):
        raise UserError("--prices takes three numbers, for cached, uncached and output tokens: 0.075,0.75,4.5.")
    print_reports(reports(paths, cache_price_ratio, tuple(map(float, prices.split(",")))), form)


@app.command()
def serve(
    engine: Annotated[str, typer.Argument(help="llamacpp, vllm, sglang, llama-cpp-python or mlx.")],
    model: Model = None,
    port: Annotated[int | None, typer.Option(help="[default: a free one]")] = None,
    sets: Sets = None,
) -> None:
    """Start a server on loopback with caching and cache counts on, and print its URL."""
    from prefixbench.experiment import load_experiment
    from prefixbench.runner import run_loop
    from prefixbench.serve import serve as keep_serving

    experiment = load_experiment({}, _overrides(sets, engine=engine, model=model, port=port))
    run_loop(keep_serving(experiment.config.server))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="prefixbench")
    except (UserError, RunError) as error:
        print(f"prefixbench: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:
        print(f"prefixbench: {error}", file=sys.stderr)
        sys.exit(1)
