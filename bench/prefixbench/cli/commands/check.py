"""Find out in 30 seconds whether caching works on a server, or with a model's chat template."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from prefixbench.cli import options
from prefixbench.core.errors import UserError
from prefixbench.core.waiting import waiting


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="the OpenAI-compatible server to check")
    parser.add_argument("--model", help="with --url, the server's name for it; else the model whose template to check")
    parser.add_argument("--chat-template", metavar="FILE", help="a Jinja template to check, or a folder of them")
    parser.add_argument(
        "--server",
        dest="engine",
        help=f"the engine, if it cannot be recognised: {options.ENGINES}",
    )
    parser.add_argument(
        "--seconds", type=options.number_between(1, 3600), default=30, help="the time limit with --url; 30 by default"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="save the JSON, which simulate and plan can --fit")
    options.add_format(parser, ("table", "json", "html"))


def execute(args: Namespace) -> None:
    if args.out:
        _require_place(args.out)
    doing = f"Checking the server, for up to {args.seconds:g} s" if args.url else "Checking the template"
    with waiting(doing, is_timed=bool(args.url)):
        from prefixbench.api.checks import check
        from prefixbench.core.files import replace_file
        from prefixbench.report.check_tables import print_check

        result = check(args.url, args.model, args.chat_template, args.engine, args.seconds)
    text = json.dumps(result.as_json(), indent=2) if args.out or args.format == "json" else ""
    if args.format == "json":
        print(text)
    elif args.format == "html":
        from prefixbench.report.check_page import check_page

        print(check_page(result))
    else:
        print_check(result)
    if args.out:
        replace_file(args.out, f"{text}\n".encode())
    sys.exit(0 if result.ok else 1)


def _require_place(out: Path) -> None:
    """Only an earlier check is overwritten."""
    if not out.parent.is_dir() or (out.exists() and not out.is_file()):
        raise UserError(f"--out {out} cannot be written: name a file in a folder that exists.")
    if out.exists():
        with out.open("rb") as file:
            start = file.read(100)
        if start and b'"prefixbench_check"' not in start:
            raise UserError(f"{out} exists, and is not a check's result: name another file.")
