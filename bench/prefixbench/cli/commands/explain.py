"""Say where each uncached token went, and what to change."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from prefixbench.cli import options
from prefixbench.core.errors import RunError
from prefixbench.core.waiting import waiting


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="a run folder, or a log: a file, a folder or a glob")
    parser.add_argument("--model", help="count with this model's tokenizer and template")
    parser.add_argument(
        "--server", dest="engine", help=f"the engine that answered, for a log that does not say: {options.ENGINES}"
    )
    parser.add_argument("--chat-template", metavar="FILE", help="ask what would be reusable with this Jinja template")
    parser.add_argument(
        "--fail-under",
        type=options.number_between(0, 100),
        metavar="PERCENT",
        help="exit 1 if less of what was sent is reusable",
    )
    options.add_format(parser, ("table", "json", "csv", "html"))


def execute(args: Namespace) -> None:
    with waiting("Comparing the requests"):
        from prefixbench.misses.explanation import explain as explained
        from prefixbench.report.explanation import print_explanation

        explanation = explained(args.path, args.model, args.chat_template, args.engine)
    print_explanation(explanation, args.format, Path(args.path).name)
    if args.fail_under is not None and (failures := explanation.failures(args.fail_under)):
        raise RunError(" ".join(failures))
