"""Builds the model of vLLM's cache."""

from dataclasses import replace

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.block_states import enlarged_block_tokens, group_layers
from prefixbench.caches.blocks import Blocks
from prefixbench.caches.checkpoints import VALUE_BYTES
from prefixbench.caches.offload import Copies, Offloaded
from prefixbench.engines.modelling import UNLIMITED_TOKENS, Modelled, Modeller
from prefixbench.engines.user_flags import UserFlags
from prefixbench.engines.vllm import settings
from prefixbench.models.shape import ModelShape


class VllmModeller(Modeller):
    @property
    def version(self) -> str:
        return rules.vllm_rules(self.setup.config.version).version

    def empty_cache(self) -> Modelled:
        pool_tokens = self._pool_tokens(self._build(None).block_tokens)
        return replace(self._build(pool_tokens), cache_tokens=pool_tokens)

    def _build(self, pool_tokens: int | None) -> Modelled:
        setup = self.setup
        on_gpu, block_tokens = setup.device == "cuda", settings.given_block_tokens(setup)
        return vllm_cache(setup.model.shape, setup.flags, setup.config.version, on_gpu, pool_tokens, block_tokens)

    def _pool_tokens(self, block_tokens: int) -> int | None:
        """Gives None on a GPU whose capacity is not named."""
        setup = self.setup
        if blocks := settings.pool_blocks(setup):
            return blocks * block_tokens
        if setup.device == "cuda":
            return None
        cache_bytes = settings.cpu_cache_gib(setup) * 2**30
        # vLLM keeps one block to itself.
        return vllm_pool_tokens(setup.model.shape, cache_bytes, settings.cpu_value_bytes(setup)) - block_tokens


def vllm_pool_tokens(shape: ModelShape, cache_bytes: int, value_bytes: int) -> int:
    """Gives the size of vLLM's pool, as its blocks times their tokens."""
    layer_values = max(shape.full_values_per_token, shape.window_values_per_token, 1)
    return cache_bytes // (group_layers(shape) * layer_values * value_bytes)


def vllm_cache(
    shape: ModelShape,
    flags: UserFlags,
    version: str | None,
    on_gpu: bool,
    pool_tokens: int | None,
    block_tokens: int | None = None,
) -> Modelled:
    """`block_tokens` is a --block-size that is not among `flags`."""
    chosen, shape = rules.vllm_rules(version), settings.with_stored_state(shape, flags, on_gpu)
    given = flags.whole(block_tokens or 0, "--block-size", least=1)
    usual = given or (chosen.gpu_block_tokens if on_gpu else settings.CPU_BLOCK_TOKENS)
    block_tokens, states = enlarged_block_tokens(shape, usual), settings.block_states(shape, flags, chosen)
    # The version decides where states are saved, and the usual block on a GPU.
    used: tuple[rules.Rules, ...] = (chosen,) if states or (on_gpu and not given) else ()
    if states and not on_gpu and not given:
        # On a CPU the scheduler forgets that blocks were enlarged, unless it was given a block size.
        states = replace(states, split_tokens=usual)
    cache: CacheModel = Blocks(block_tokens, pool_tokens or UNLIMITED_TOKENS, states)
    if offload_gib := flags.number("--kv-offloading-size"):
        host = Blocks(block_tokens, vllm_pool_tokens(shape, int(offload_gib * 2**30), VALUE_BYTES), states)
        cache, used = Offloaded(cache, host, Copies.PROMPT), (*used, rules.VLLM_OFFLOAD)
    return Modelled(cache, block_tokens, used)


MODELLER = VllmModeller
