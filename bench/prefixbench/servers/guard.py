"""Runs a server, and kills it when prefixbench goes away, even by `kill -9`.

A process of its own, on the standard library alone. Its arguments are: LOG SCRATCH_DIR COMMAND...
It keeps keys and paths out of the log that it writes.
Its standard input is a pipe from the parent, which the system closes when the parent ends.
"""

import contextlib
import ctypes
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from prefixbench.core.scrubbing import HIDDEN, is_secret_flag, scrubbed

GRACE_S = 5
PR_SET_PDEATHSIG = 1


def _secrets_in(command: tuple[str, ...]) -> list[str]:
    """Finds the keys in a command line, which a server may repeat in any wording. A short one would match too much."""
    words = [word for argument in command for word in re.split(r"[=\s]+", argument, maxsplit=1)]
    return [value for flag, value in itertools.pairwise(words) if is_secret_flag(flag) and re.match(r"[^-].{5}", value)]


def _end_with_guard() -> None:
    """For when the guard itself is killed, as Ray does on a node that it gives up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def main(log: str, scratch: str, *command: str) -> int:
    with Path(log).open("a", buffering=1, encoding="utf-8") as file:
        try:
            server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=scratch,
                process_group=0,
                preexec_fn=_end_with_guard,
                errors="replace",
            )
        except OSError as error:
            file.write(scrubbed(f"{error}\n"))
            return 127

        def send(signal_number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal_number)

        def stop(*_: object) -> None:
            send(signal.SIGTERM)
            signal.alarm(GRACE_S)

        def watch_parent() -> None:
            os.read(0, 1)
            stop()

        def copy_log() -> None:
            secrets = _secrets_in(command)
            for line in server.stdout or ():
                for secret in secrets:
                    line = line.replace(secret, HIDDEN)
                file.write(scrubbed(line))

        signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
        signal.signal(signal.SIGTERM, stop)
        copier = threading.Thread(target=copy_log, daemon=True)
        copier.start()
        threading.Thread(target=watch_parent, daemon=True).start()
        status = server.wait()
        send(signal.SIGKILL)  # workers that outlived it
        copier.join(GRACE_S)
    shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
