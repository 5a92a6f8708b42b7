"""Shows that a long step is under way."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def waiting(doing: str, is_timed: bool = False) -> Iterator[None]:
    """Shows a spinner on a terminal, which is gone when the step ends. Elsewhere it prints and loads nothing.

    A step that takes times gets a plain line, since the spinner's thread would disturb them.
    """
    if not sys.stderr.isatty():
        yield
        return
    from prefixbench.core.console import say, stderr

    if is_timed:
        say(doing)
        yield
        return
    with stderr.status(doing):
        yield
