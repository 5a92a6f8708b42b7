"""Runs a user's shell command with a time limit, and leaves none of its processes behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

KEPT_OUTPUT_BYTES = 8000


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it ran out of time
    output: str  # the end of what it printed


async def run_shell(command: str, folder: Path, env: dict[str, str], time_limit_s: float) -> Ended:
    with tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_shell(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = await asyncio.wait_for(process.wait(), time_limit_s)
        except TimeoutError:
            status = None
        finally:
            _kill_all(process.pid)
            await process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES))
        return Ended(status, output.read().decode(errors="replace"))


def _kill_all(leader: int) -> None:
    """An agent may start its tools in sessions of their own, so its descendants are ended as well as its group."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
