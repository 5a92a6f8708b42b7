"""The settings of SGLang that a launch and its model share."""

from prefixbench.engines.setup import Setup

CPU_CACHE_BYTES = 2 * 2**30
CPU_CACHE_TOKENS = 2**20


def capacity_tokens(setup: Setup) -> int | None:
    """Gives None where SGLang sizes its pool by itself."""
    if setup.config.cache_tokens or setup.device != "cpu":
        return setup.config.cache_tokens
    # On a CPU it would take most of the machine's memory.
    return max(setup.context, min(CPU_CACHE_TOKENS, CPU_CACHE_BYTES // setup.model.kv_bytes_per_token(4)))


def least_output_tokens(is_known_plain: bool) -> int:
    """A request that ends with its prefill keeps the window of its whole last chunk, which no live turn does."""
    return 1 if is_known_plain else 2
