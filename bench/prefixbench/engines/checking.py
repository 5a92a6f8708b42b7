"""Refuses a server's settings that cannot work, before anything is installed or started."""

from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.engines.parts import launcher_of
from prefixbench.engines.setup import Setup

LAUNCH_SETTINGS = [
    "slots",
    "caching",
    "cache_tokens",
    "host_cache_mib",
    "quantization",
    "chat_template",
    "package",
    "args",
    "port",
]


def check_server(config: ServerConfig, launching: bool = True) -> None:
    """With `launching`, it also checks that this machine can launch the server."""
    if config.url:
        _check_attached(config)
        return
    setup = Setup(config)
    if not launching:
        setup.check()
        return
    if config.device not in (None, hardware.device()):
        raise UserError(f"server.device is {config.device}, and this machine's is {hardware.device()}: remove it.")
    launcher = launcher_of(setup)
    # These two come first, as a look at a GGUF model downloads it.
    launcher.check_machine()
    launcher.check_memory()
    setup.check()
    launcher.check()


def _check_attached(config: ServerConfig) -> None:
    for key in LAUNCH_SETTINGS:
        if getattr(config, key) != ServerConfig.model_fields[key].default:
            raise UserError(f"server.{key} applies only to a server that prefixbench launches: remove it, or the url.")
