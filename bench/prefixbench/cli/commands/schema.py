"""Print the JSON schema of configs, for editors."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def execute(args: Namespace) -> None:
    import json

    from prefixbench.runner.config import json_schema

    print(json.dumps(json_schema(), indent=1))
