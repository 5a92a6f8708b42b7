"""Chooses between launching a server and attaching to one."""

from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.engines.checking import check_server
from prefixbench.servers.attached import AttachedServer
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.server import Server


def new_server(config: ServerConfig, log: Path, replica: int = 0) -> Server:
    """Gives a server whose settings are checked. `async with` opens it."""
    check_server(config)
    return AttachedServer(config) if config.url else LaunchedServer(config, log, replica)
