"""Builds the model of SGLang's cache."""

from dataclasses import replace

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import VALUE_BYTES
from prefixbench.caches.offload import Copies, Offloaded
from prefixbench.caches.radix import Radix
from prefixbench.caches.radix_states import States, Windows
from prefixbench.core.errors import UserError
from prefixbench.engines.modelling import UNLIMITED_TOKENS, Modelled, Modeller
from prefixbench.engines.sglang import scheduling, settings
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models.shape import Kind, ModelShape

LEAST_LOADED_TOKENS = 10  # from the host tier
STATE_MEMORY_RATIO = 0.9  # of the states' pool to that of the tokens


class SglangModeller(Modeller):
    @property
    def version(self) -> str:
        return rules.SGLANG_VERSION

    @property
    def least_output_tokens(self) -> int:
        return settings.least_output_tokens(is_known_plain=not self.setup.model.needs_checkpoints)

    def empty_cache(self) -> Modelled:
        if self.setup.device == "metal":
            raise UserError("SGLang is not modelled on Apple silicon: set server.device to cuda, or use llamacpp.")
        setup, capacity_tokens = self.setup, settings.capacity_tokens(self.setup)
        modelled = sglang_cache(setup.model.shape, setup.flags, setup.device == "cuda", capacity_tokens)
        return replace(modelled, cache_tokens=capacity_tokens)


def sglang_cache(shape: ModelShape, flags: UserFlags, on_gpu: bool, capacity_tokens: int | None) -> Modelled:
    page_tokens, capacity = flags.whole(1, "--page-size", least=1), capacity_tokens or UNLIMITED_TOKENS
    states = _sglang_states(shape, flags, on_gpu, capacity)
    cache: CacheModel = Radix(page_tokens, capacity, states)
    used: tuple[rules.Rules, ...] = ()
    if states:
        used = (rules.SGLANG_WINDOW if isinstance(states, Windows) else rules.SGLANG_RECURRENT,)
    if flags.has("--enable-hierarchical-cache"):
        size_gb, policy = flags.number("--hicache-size"), flags.value("--hicache-write-policy")
        host_tokens = int(capacity * (flags.number("--hicache-ratio") or 2))
        if size_gb:
            host_tokens = int(size_gb * 1e9) // shape.kv_bytes_per_token(VALUE_BYTES)
        if policy == "write_back":  # it copies on eviction, so the tiers hold different tokens
            host_tokens += capacity
        if isinstance(states, States) and states.most_states:
            states = replace(states, most_states=states.most_states * host_tokens // capacity)
        copies = Copies.REUSED if policy == "write_through_selective" else Copies.EVERYTHING
        cache = Offloaded(cache, Radix(page_tokens, host_tokens, states), copies, LEAST_LOADED_TOKENS)
        used = (*used, rules.SGLANG_OFFLOAD)
    return Modelled(cache, page_tokens, used)


def _sglang_states(shape: ModelShape, flags: UserFlags, on_gpu: bool, capacity_tokens: int) -> Windows | States | None:
    chunk_tokens = scheduling.chunk_tokens(flags, on_gpu)
    if shape.kind is Kind.WINDOW and not flags.has("--disable-hybrid-swa-memory"):
        pool_ratio = flags.number("--swa-full-tokens-ratio") or Windows.pool_ratio
        return Windows(shape.window_tokens, chunk_tokens, pool_ratio)
    if shape.kind is not Kind.RECURRENT:
        return None
    strategy = flags.value("--mamba-radix-cache-strategy") or "auto"
    memory_ratio = flags.number("--mamba-full-memory-ratio") or STATE_MEMORY_RATIO
    state_memory_bytes = memory_ratio * capacity_tokens * shape.kv_bytes_per_token(VALUE_BYTES)
    return States(
        exact_end=strategy == "no_buffer" or (strategy == "auto" and not on_gpu),
        most_states=flags.whole(int(state_memory_bytes // max(1, shape.state_bytes)), "--max-mamba-cache-size"),
        track_tokens=flags.whole(States.track_tokens, "--mamba-track-interval", least=1),
        chunk_tokens=chunk_tokens,
        saves_chunks=flags.whole(2, "--hybrid-cache-checkpoints-level") >= 3,
    )


MODELLER = SglangModeller
