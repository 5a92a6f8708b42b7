"""A launched server's process."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from prefixbench import guard
from prefixbench.errors import RunError, UserError

HOST = "127.0.0.1"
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


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)


def free_port(wanted: int | None = None) -> int:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((HOST, wanted or 0))
        except OSError as error:
            raise UserError(f"Port {wanted} is busy ({error.strerror}): remove server.port, or use --url.") from None
        return int(listener.getsockname()[1])


class Process:
    def __init__(self, command: Command, log: Path, scratch: Path) -> None:
        self.log = log
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(HIDDEN_ENV)}
        inherited.pop("HOST", None)  # llama-cpp-python lets these overrule its flags
        inherited.pop("PORT", None)
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, str(log.absolute()), str(scratch), *command.argv],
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
        lines = self.log.read_text(errors="replace").splitlines()[-15:] if self.log.exists() else []
        return RunError(f"{what}. Its log ends with:\n" + "\n".join(f"    {line[:300]}" for line in lines))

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
