"""The command line's grammar. A richer parser than argparse would take longer to load than some commands to run."""

import argparse
import importlib
import pkgutil
from typing import NoReturn

from prefixbench.cli import commands
from prefixbench.core.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, as that would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(f"prefixbench {version('prefixbench')}")
        parser.exit()


def parser() -> argparse.ArgumentParser:
    top = _Parser("prefixbench", description="Measures how agent context strategies use an LLM server's prefix cache.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in dict.fromkeys([*(name for name in commands.ORDER if name in found), *found]):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        own = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(own)
        own.set_defaults(execute=command.execute)
    return top
