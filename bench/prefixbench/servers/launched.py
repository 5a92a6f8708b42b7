"""A server that we start and stop."""

import shutil
import tempfile
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.core.console import say
from prefixbench.core.errors import RunError
from prefixbench.core.ports import LOOPBACK, free_port
from prefixbench.engines.command import Command
from prefixbench.engines.description import describe_own
from prefixbench.engines.launching import own_gpus
from prefixbench.engines.origin import Launched
from prefixbench.engines.parts import launcher_of, speaker_of
from prefixbench.engines.setup import Setup
from prefixbench.models.prompter import Prompter
from prefixbench.results.meta import ServerDescription
from prefixbench.servers.process import Process
from prefixbench.servers.server import Server
from prefixbench.wire.client import Client


class LaunchedServer(Server):
    process: Process  # these two are known once the server is open
    command: Command

    def __init__(self, config: ServerConfig, log: Path, replica: int = 0) -> None:
        super().__init__(config)
        self.setup = Setup(config, replica=replica)
        self.launcher = launcher_of(self.setup)
        self.speaker = speaker_of(Launched(self.setup, log))
        self._log = log
        self._was_started = False

    async def __aexit__(self, *_: object) -> None:
        if self._was_started:
            self.process.stop()
        await super().__aexit__()

    def _connect(self) -> Client:
        self._port = free_port(self.config.port)
        self.url = f"http://{LOOPBACK}:{self._port}"
        return Client(self.url, self.config.timeout_s)

    async def _open(self) -> None:
        await self.restart()
        if await self.launcher.wants_relaunch(self.client, self.speaker):
            await self.restart()
        listing = next(iter(await self._models()), {})
        self.resolved = self.launcher.completed(await self.speaker.inspect(self.client, listing), self._log)
        if self.setup.device == "cpu" and hardware.unused_gpu():
            self.resolved.notes.append(f"It ran on the CPU. {hardware.unused_gpu()}")

    async def restart(self) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="prefixbench-"))
        try:
            command = self.launcher.command(self._port, scratch)
        except BaseException:
            shutil.rmtree(scratch)
            raise
        if self._was_started:
            self.process.stop()
        else:
            say(f"Starting {self.facts.name} with {self.setup.model.name}")
            if self.setup.device == "cpu" and hardware.unused_gpu():
                say(f"It runs on the CPU. {hardware.unused_gpu()}")
        self.command = Command([*command.argv, *self.config.args], command.env | own_gpus(self.setup))
        self.process = Process(self.command, self._log, scratch)
        self._was_started = True
        await self.process.wait_until(lambda: self.launcher.ready(self.client, self.speaker), self.config.timeout_s)

    def describe(self) -> ServerDescription:
        description = describe_own(self.setup, self.resolved)
        description["command"], description["env"] = self.command.argv, self.command.env
        return description

    def failure(self, what: str) -> RunError:
        return self.process.failure(what)

    @property
    def prompter(self) -> Prompter | None:
        return self.setup.prompter

    @property
    def _asked_context(self) -> int:
        return self.setup.context
