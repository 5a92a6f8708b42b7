"""The command line. Each command imports what it needs, so that --help is quick."""

import re
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixbench.errors import RunError, UserError

if TYPE_CHECKING:
    from prefixbench.experiment import Experiment
    from prefixbench.runner import Mode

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


class TableOrJson(StrEnum):
    table = "table"
    json = "json"


DryRun = Annotated[bool, typer.Option("--dry-run", help="Show arms, requests and tokens. Start nothing.")]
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
    dry_run: DryRun = False,
    ray: Annotated[str | None, typer.Option(metavar="[ADDRESS]", help="Run each server on a Ray cluster.")] = None,
) -> None:
    """Replay conversations under each strategy, and report."""
    from prefixbench.experiment import load_experiment
    from prefixbench.runner import Mode

    experiment = load_experiment(config, _overrides(sets, engine=server, model=model, url=url))
    _plan(experiment) if dry_run else _measure(experiment, out, Mode(ray=ray))


def _plan(experiment: "Experiment", launching: bool = True) -> None:
    from prefixbench.dry_run import dry_run
    from prefixbench.loop import run_loop
    from prefixbench.report.table import print_table, terminal

    table, refusal = run_loop(dry_run(experiment, launching))
    print_table(terminal(), table)
    if refusal:
        raise refusal


def _measure(experiment: "Experiment", out: Path | None, mode: "Mode", form: str = "table") -> None:
    from prefixbench import runner
    from prefixbench.console import say

    folder = out or runner.new_folder(experiment.name)
    try:
        runner.measure(experiment, folder, mode)
    except KeyboardInterrupt:
        say(f"Interrupted. What finished is kept: resume with --out {folder}")
        raise
    from prefixbench.report.formats import print_reports
    from prefixbench.report.html import write_report

    written = write_report(folder)
    print_reports([written], form)
    say(f"\nReport: {folder / 'report.html'}")
    raise typer.Exit(any(row["status"] not in ("ok", "skipped") for row in written.rows))


@app.command()
def report(
    paths: Annotated[
        list[Path], typer.Argument(help="Run folders, or the KV cache demo's files. Two runs are compared.")
    ],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
    cache_price_ratio: Annotated[float, typer.Option(help="Price of a cached token; an uncached one costs 1.")] = 0.1,
    prices: Annotated[str, typer.Option(help="Per million cached, uncached and output tokens.")] = "0.075,0.75,4.5",
    text: Annotated[bool | None, typer.Option(help="Quote prompts in HTML. [default: only generated ones]")] = None,
    fail_over: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=0, help="Exit 1 if the second run is clearly this much worse."),
    ] = None,
) -> None:
    """Print the tables of finished or interrupted runs."""
    from prefixbench.report.content import reports
    from prefixbench.report.formats import print_reports

    if not 0 <= cache_price_ratio <= 1:
        raise UserError("--cache-price-ratio is a share of the full price: give a number from 0 to 1.")
    if not re.fullmatch(r"(\d*\.?\d+, ?){2}\d*\.?\d+", prices):
        raise UserError("--prices takes three numbers, for cached, uncached and output tokens: 0.075,0.75,4.5.")
    found = reports(paths, cache_price_ratio, tuple(map(float, prices.split(","))), text)
    if fail_over is not None and not found[-1].comparison:
        raise UserError("--fail-over compares two run folders that have arms of the same name: give the earlier first.")
    print_reports(found, form)
    if fail_over is not None and found[-1].comparison and (worse := found[-1].comparison.regressions(fail_over)):
        raise RunError(f"Worse than before: {'; '.join(worse)}.")


@app.command()
def explain(
    path: Annotated[str, typer.Argument(help="A run folder, or a log: a file, a folder or a glob.")],
    model: Annotated[str | None, typer.Option(help="Count with this model's tokenizer and template.")] = None,
    chat_template: Annotated[str | None, typer.Option(metavar="FILE", help="A Jinja template to use.")] = None,
    form: Annotated[TableOrJson, typer.Option("--format", case_sensitive=False)] = TableOrJson.table,
    fail_under: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit 1 if less of what was sent before can be reused.")
    ] = None,
) -> None:
    """Say where each uncached token went, and what to change."""
    from prefixbench.misses.explanation import explain as explained
    from prefixbench.report.ledger_tables import print_explanation

    if fail_under is not None and not 0 <= fail_under <= 100:
        raise UserError("--fail-under is a percentage: give a number from 0 to 100.")
    explanation = explained(path, model, chat_template)
    print_explanation(explanation, form)
    low = [
        row
        for row in explanation.ledger
        if fail_under and row["reuse_pct"] is not None and row["reuse_pct"] < fail_under
    ]
    if low:
        raise RunError(
            f"Reuse is under {fail_under:g}%: " + ", ".join(f"{r['arm']} {r['reuse_pct']:.1f}%" for r in low)
        )


@app.command()
def simulate(
    config: Annotated[str, typer.Argument(metavar="CONFIG|TRACE", help="A config, or a Mooncake-format trace.")],
    server: Engine = None,
    model: Model = None,
    out: Out = None,
    sets: Sets = None,
    dry_run: DryRun = False,
    fit: Annotated[Path | None, typer.Option(metavar="RUN", help="Take times from this measured run.")] = None,
    capacity_blocks: Annotated[str | None, typer.Option(metavar="N,N,...", help="Capacities for a trace.")] = None,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
) -> None:
    """Predict a run with a model of the cache, or a trace's hit rate against capacity."""
    from prefixbench.logs.block_trace import is_trace

    if capacity_blocks is not None or is_trace(Path(config)):
        from prefixbench.report.curve import print_curve
        from prefixbench.simulator.traces import capacity_curve

        if capacity_blocks is not None and not re.fullmatch(r"( ?[1-9]\d{0,17} ?(,|$))+", capacity_blocks):
            raise UserError("--capacity-blocks takes whole numbers above 0, such as 1000,10000.")
        print_curve(capacity_curve(config, list(map(int, re.findall(r"\d+", capacity_blocks or "")))), form)
        return
    from prefixbench.experiment import load_experiment
    from prefixbench.runner import Mode

    experiment = load_experiment(config, _overrides(sets, engine=server, model=model))
    _plan(experiment, launching=False) if dry_run else _measure(experiment, out, Mode(simulated=True, fit=fit), form)


@app.command()
def agent(
    task: Annotated[str, typer.Option(help="What to ask.")] = "What does this project do? Read its files to find out.",
    root_dir: Annotated[str, typer.Option(help="The only folder that the agent can read.")] = ".",
    mode: Annotated[str | None, typer.Option(help="Any strategy.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Run the six modes.")] = False,
    server: Engine = None,
    model: Model = None,
    url: Url = None,
    out: Out = None,
    sets: Sets = None,
) -> None:
    """Run a live file agent under a strategy."""
    from dataclasses import replace

    from prefixbench.experiment import load_experiment
    from prefixbench.live_view import chosen_strategies, show
    from prefixbench.runner import Mode

    if strategies := chosen_strategies(mode, compare):
        config = {"workload": {"kind": "agent", "task": task, "root_dir": root_dir}, "strategies": strategies}
        experiment = load_experiment(config, _overrides(sets, engine=server, model=model, url=url))
        _measure(replace(experiment, name="agent"), out, Mode(watch=show))


@app.command()
def record(
    url: Annotated[str, typer.Option(help="The OpenAI-compatible server to pass requests on to.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The log to create.")],
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: a free one]")] = None,
) -> None:
    """Log an agent's requests through a loopback proxy, and print its URL."""
    from contextlib import suppress

    from prefixbench.experiment import load_experiment
    from prefixbench.loop import run_loop
    from prefixbench.recorder import record as keep_recording

    checked_url = load_experiment({"server": {"url": url}}).config.server.url
    with suppress(KeyboardInterrupt):  # the way to end it
        run_loop(keep_recording(str(checked_url), out, port))


@app.command()
def schema() -> None:
    """Print the JSON schema of configs, for editors."""
    import json

    from prefixbench.config import json_schema

    print(json.dumps(json_schema(), indent=1))


@app.command()
def serve(
    engine: Annotated[str, typer.Argument(help="llamacpp, vllm, sglang, llama-cpp-python or mlx.")],
    model: Model = None,
    port: Annotated[int | None, typer.Option(help="[default: a free one]")] = None,
    sets: Sets = None,
) -> None:
    """Start a server on loopback with caching and cache counts on, and print its URL."""
    from prefixbench.experiment import load_experiment
    from prefixbench.loop import run_loop
    from prefixbench.serve import serve as keep_serving

    experiment = load_experiment({}, _overrides(sets, engine=engine, model=model, port=port))
    run_loop(keep_serving(experiment.config.server))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # The parser has no options with an optional value.
    words = sys.argv[1:]
    bare = [
        word == "--ray" and not re.match(r"auto$|[^-].*:", after)
        for word, after in zip(words, [*words[1:], ""], strict=False)
    ]
    try:
        app(
            ["--ray=auto" if is_bare else word for word, is_bare in zip(words, bare, strict=True)],
            prog_name="prefixbench",
        )
    except (UserError, RunError) as error:
        print(f"prefixbench: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:
        print(f"prefixbench: {error}", file=sys.stderr)
        sys.exit(1)
