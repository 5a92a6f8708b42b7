"""Progress goes to stderr, and is never read as markup."""

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    stderr.print(text)
