"""A launched server's process."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from prefixbench.core.errors import RunError
from prefixbench.engines.command import Command
from prefixbench.servers.crash import cause_lines

# With -I and -S it starts in a few milliseconds, but then it must be told where this package is.
RUN_GUARD = (
    f"import runpy, sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "runpy.run_module('prefixbench.servers.guard', run_name='__main__')"
)
QUIET_ENV = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# These would change a server's settings, or lock us out, without showing in its recorded command line.
HIDDEN_ENV = ("LLAMA_ARG_", "LLAMA_API_KEY", "VLLM_API_KEY", "PREFIXBENCH_API_KEY", "CONFIG_FILE", "API_KEY")


def _indented(lines: list[str]) -> str:
    return "".join(f"\n    {line[:400]}" for line in lines)


class Process:
    def __init__(self, command: Command, log: Path, scratch: Path) -> None:
        self.log = log
        self._log_start_bytes = log.stat().st_size if log.exists() else 0  # a restart adds to the same log
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(HIDDEN_ENV)}
        inherited.pop("HOST", None)  # llama-cpp-python lets these overrule its flags
        inherited.pop("PORT", None)
        # A server calls the tools of its own environment, such as ninja, by their bare names.
        inherited["PATH"] = os.pathsep.join([str(Path(command.argv[0]).parent), os.environ.get("PATH", os.defpath)])
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", RUN_GUARD, str(log.absolute()), str(scratch), *command.argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=inherited | QUIET_ENV | command.env,
            start_new_session=True,
        )
        self.pid = self._guard.pid

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    def failure(self, what: str) -> RunError:
        written = self.log.read_bytes()[self._log_start_bytes :] if self.log.exists() else b""
        lines = written.decode(errors="replace").splitlines()
        causes = cause_lines(lines)
        if not causes:
            return RunError(f"{what}. Its log ends with:{_indented(lines[-15:])}")
        return RunError(f"{what}. The likely cause:{_indented(causes)}\nIts log ends with:{_indented(lines[-5:])}")

    async def wait_until(self, ready: Callable[[], Awaitable[bool]], timeout_s: float) -> None:
        started = time.monotonic()
        while not await ready():
            waited_s = time.monotonic() - started
            if not self.alive:
                raise self.failure(f"The server exited with status {self._guard.returncode} before it was ready")
            if waited_s > timeout_s:
                raise self.failure(f"The server was not ready after {timeout_s:g} s (server.timeout_s)")
            await asyncio.sleep(min(0.5, 0.02 + waited_s / 20))

    def stop(self) -> None:
        self._guard.communicate()
