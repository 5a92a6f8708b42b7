"""Shows that a long step is under way."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """Shows a spinner on a terminal, which is gone when the step ends. Elsewhere it prints and loads nothing."""
    if not sys.stderr.isatty():
        yield
        return
    from prefixbench.core.console import stderr

    with stderr.status(doing):
        yield
