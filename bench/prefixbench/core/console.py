"""Progress goes to stderr. It is never read as markup, and cannot steer the terminal."""

from rich.console import Console

from prefixbench.core.errors import printable

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    stderr.print(printable(text))
