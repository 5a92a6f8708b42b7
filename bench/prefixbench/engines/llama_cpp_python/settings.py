"""The settings of llama-cpp-python that launching and speaking share."""

from prefixbench.engines.setup import Setup


def saved_tokens(setup: Setup) -> int:
    """Gives the size of its cache of earlier sequences, beside the one that it holds."""
    if not setup.config.caching or not setup.config.cache_tokens:
        return 0
    return setup.config.cache_tokens - setup.context
