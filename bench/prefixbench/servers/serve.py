"""`prefixbench serve`: a server with the benchmark's settings, until Ctrl-C."""

import asyncio
import tempfile
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.console import say
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.opening import new_server


async def serve(config: ServerConfig) -> None:
    with tempfile.TemporaryDirectory(prefix="prefixbench-") as folder:
        log = Path(folder) / "server.log"
        async with new_server(config, log) as server:
            say(f"Ready, as the model '{server.served_name}'. The log is {log}. Stop with Ctrl-C.")
            print(server.url, flush=True)
            while isinstance(server, LaunchedServer):
                if not server.process.alive:
                    raise server.process.failure("The server died")
                await asyncio.sleep(0.5)
