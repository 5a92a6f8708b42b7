"""The settings of llama.cpp that a launch and its model share."""

from prefixbench.core.errors import UserError
from prefixbench.engines.setup import Setup

DEFAULT_HOST_CACHE_MIB = 8192


def slots(setup: Setup) -> int:
    config = setup.config
    number = config.slots or (config.cache_tokens or setup.context) // setup.context
    if config.cache_tokens and (config.cache_tokens != number * setup.context or config.host_cache_mib):
        raise UserError(
            f"llama.cpp's capacity is slots × context ({number} × {setup.context:,}) with no host cache: "
            "make server.cache_tokens agree."
        )
    return number


def host_cache_mib(setup: Setup) -> int:
    """Gives the size of the host cache. A negative one sets no limit."""
    config, given = setup.config, setup.flags.value("--cache-ram", "-cram")
    if given:
        return int(given) if given.lstrip("-").isdigit() else DEFAULT_HOST_CACHE_MIB
    if config.cache_tokens or not config.caching:
        return 0
    return DEFAULT_HOST_CACHE_MIB if config.host_cache_mib is None else config.host_cache_mib
