"""Runs a command as this process's one job, and turns its errors into one sentence and an exit status."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from prefixbench.core.errors import RunError, UserError, printable


def _prepare_stdout() -> None:
    """Puts a buffer before a raw stdout, as PYTHONUNBUFFERED makes it: one raw write may take only part of a text."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):
        return
    if isinstance(stdout.buffer, io.RawIOBase):
        buffered = io.BufferedWriter(io.FileIO(stdout.fileno(), "w", closefd=False))
        sys.stdout = stdout = io.TextIOWrapper(buffered, stdout.encoding, line_buffering=True)
    stdout.reconfigure(errors="replace")
    with suppress(OSError):  # a stream in memory has no descriptor
        os.set_blocking(stdout.fileno(), True)


def run_as_process(command: Callable[[], None]) -> None:
    gc.set_threshold(100_000)  # collections would otherwise slow imports, and pause the timing of requests
    # A script that starts a command with `&` makes it ignore SIGINT, and SIGTERM ends it by way of SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    _prepare_stdout()
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        sys.exit(1)
    except (UserError, RunError, OSError) as error:
        print(printable(f"prefixbench: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
