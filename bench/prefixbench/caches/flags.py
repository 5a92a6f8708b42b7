"""Builds each server's cache model from the model's shape and the server's flags."""

from dataclasses import dataclass, replace
from typing import Protocol

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.block_states import BlockStates, enlarged_block_tokens, group_layers
from prefixbench.caches.blocks import Blocks
from prefixbench.caches.checkpoints import VALUE_BYTES, Checkpoints
from prefixbench.caches.offload import Copies, Offloaded
from prefixbench.caches.radix import Radix
from prefixbench.caches.radix_states import States, Windows
from prefixbench.caches.slots import Slots
from prefixbench.core.errors import UserError
from prefixbench.core.prefix import Tokens
from prefixbench.models.shape import Kind, ModelShape

UNLIMITED_TOKENS = 2**60
VLLM_CPU_BLOCK_TOKENS = 128
SGLANG_LEAST_LOADED_TOKENS = 10


class Flags(Protocol):
    """Gives the last value of any of these flags, or None if none of them is set."""

    def user_value(self, *flags: str) -> str | None: ...

    def user_number(self, *flags: str) -> float | None: ...


@dataclass(frozen=True)
class Modelled:
    cache: CacheModel
    block_tokens: int
    used: tuple[rules.Rules, ...] = ()  # the rules beyond a plain model's

    def notes(self) -> list[str]:
        """Names the rules that no run has confirmed."""
        unrun = [each.version for each in self.used if not each.was_run]
        return [f"The cache rules of {name} for this model were read in its source, and never run." for name in unrun]


def llamacpp_cache(
    shape: ModelShape, flags: Flags, version: str | None, slots: int, host_cache_mib: int, user_mark: Tokens = ""
) -> Modelled:
    """A negative `host_cache_mib` sets no limit. `user_mark` is the tokens that start a user's message."""
    host_tokens = (host_cache_mib << 20) // shape.kv_bytes_per_token(VALUE_BYTES)
    if host_cache_mib < 0:
        host_tokens = UNLIMITED_TOKENS
    similarity = flags.user_number("--slot-prompt-similarity", "-sps")
    keeps_all_tokens = shape.kind is Kind.WINDOW and flags.user_value("--swa-full") is not None
    checkpoints = None
    if shape.kind is not Kind.PLAIN and not keeps_all_tokens:
        chosen = rules.llamacpp_rules(version)
        batch_tokens = _whole(flags, Checkpoints.batch_tokens, "--batch-size", "-b", least=1)
        micro_batch_tokens = _whole(flags, Checkpoints.micro_batch_tokens, "--ubatch-size", "-ub", least=1)
        checkpoints = Checkpoints(
            shape,
            chosen,
            most=_whole(flags, Checkpoints.most, "--ctx-checkpoints", "--swa-checkpoints", "-ctxcp"),
            spacing_tokens=_whole(flags, Checkpoints.spacing_tokens, *chosen.spacing_flags, least=-1),
            batch_tokens=batch_tokens,
            micro_batch_tokens=min(batch_tokens, micro_batch_tokens),
            user_mark=user_mark,
        )
    cache = Slots(slots, host_tokens, 0.1 if similarity is None else similarity, checkpoints)
    return Modelled(cache, 1, (checkpoints.rules,) if checkpoints else ())


def vllm_pool_tokens(shape: ModelShape, cache_bytes: int, value_bytes: int) -> int:
    """Gives the size of vLLM's pool, as its blocks times their tokens."""
    layer_values = max(shape.full_values_per_token, shape.window_values_per_token, 1)
    return cache_bytes // (group_layers(shape) * layer_values * value_bytes)


def vllm_cache(
    shape: ModelShape,
    flags: Flags,
    version: str | None,
    on_gpu: bool,
    pool_tokens: int | None,
    block_tokens: int | None = None,
) -> Modelled:
    """`block_tokens` is a --block-size that is not among `flags`."""
    chosen = rules.vllm_rules(version)
    given = _whole(flags, block_tokens or 0, "--block-size", least=1)
    usual = given or (chosen.gpu_block_tokens if on_gpu else VLLM_CPU_BLOCK_TOKENS)
    block_tokens, states = enlarged_block_tokens(shape, usual), None
    used: tuple[rules.Rules, ...] = ()
    keeps_all_tokens = shape.kind is Kind.WINDOW and flags.user_value("--disable-hybrid-kv-cache-manager") is not None
    if shape.kind is not Kind.PLAIN and not keeps_all_tokens:
        retention = "--prefix-cache-retention-interval"
        states = BlockStates(
            shape,
            chosen,
            retention_tokens=None if flags.user_value(retention) == "None" else _whole(flags, 0, retention),
            chunk_tokens=_whole(flags, BlockStates.chunk_tokens, "--max-num-batched-tokens", least=1),
            # On a CPU the scheduler forgets that blocks were enlarged, unless it was given a block size.
            split_tokens=None if on_gpu or given else usual,
        )
        used = (chosen,)
    cache: CacheModel = Blocks(block_tokens, pool_tokens or UNLIMITED_TOKENS, states)
    if offload_gib := flags.user_number("--kv-offloading-size"):
        host = Blocks(block_tokens, vllm_pool_tokens(shape, int(offload_gib * 2**30), VALUE_BYTES), states)
        cache, used = Offloaded(cache, host, Copies.PROMPT), (*used, rules.VLLM_OFFLOAD)
    return Modelled(cache, block_tokens, used)


def sglang_cache(shape: ModelShape, flags: Flags, on_gpu: bool, capacity_tokens: int | None) -> Modelled:
    page_tokens, capacity = _whole(flags, 1, "--page-size", least=1), capacity_tokens or UNLIMITED_TOKENS
    states = _sglang_states(shape, flags, on_gpu, capacity)
    cache: CacheModel = Radix(page_tokens, capacity, states)
    used: tuple[rules.Rules, ...] = ()
    if states:
        used = (rules.SGLANG_WINDOW if isinstance(states, Windows) else rules.SGLANG_RECURRENT,)
    if flags.user_value("--enable-hierarchical-cache") is not None:
        size_gb, policy = flags.user_number("--hicache-size"), flags.user_value("--hicache-write-policy")
        host_tokens = int(capacity * (flags.user_number("--hicache-ratio") or 2))
        if size_gb:
            host_tokens = int(size_gb * 1e9) // shape.kv_bytes_per_token(VALUE_BYTES)
        if policy == "write_back":  # it copies on eviction, so the tiers hold different tokens
            host_tokens += capacity
        if isinstance(states, States) and states.most_states:
            states = replace(states, most_states=states.most_states * host_tokens // capacity)
        copies = Copies.REUSED if policy == "write_through_selective" else Copies.EVERYTHING
        cache = Offloaded(cache, Radix(page_tokens, host_tokens, states), copies, SGLANG_LEAST_LOADED_TOKENS)
        used = (*used, rules.SGLANG_OFFLOAD)
    return Modelled(cache, page_tokens, used)


def _sglang_states(shape: ModelShape, flags: Flags, on_gpu: bool, capacity_tokens: int) -> Windows | States | None:
    chunk_tokens = _whole(flags, 8192 if on_gpu else 4096, "--chunked-prefill-size", least=-1)
    if chunk_tokens <= 0:
        chunk_tokens = UNLIMITED_TOKENS
    if shape.kind is Kind.WINDOW and flags.user_value("--disable-hybrid-swa-memory") is None:
        pool_ratio = flags.user_number("--swa-full-tokens-ratio") or Windows.pool_ratio
        return Windows(shape.window_tokens, chunk_tokens, pool_ratio)
    if shape.kind is not Kind.RECURRENT:
        return None
    strategy = flags.user_value("--mamba-radix-cache-strategy") or "auto"
    memory_ratio = flags.user_number("--mamba-full-memory-ratio") or 0.9
    state_memory_bytes = memory_ratio * capacity_tokens * shape.kv_bytes_per_token(VALUE_BYTES)
    return States(
        exact_end=strategy == "no_buffer" or (strategy == "auto" and not on_gpu),
        most_states=_whole(flags, int(state_memory_bytes // max(1, shape.state_bytes)), "--max-mamba-cache-size"),
        track_tokens=_whole(flags, States.track_tokens, "--mamba-track-interval", least=1),
        chunk_tokens=chunk_tokens,
        saves_chunks=_whole(flags, 2, "--hybrid-cache-checkpoints-level") >= 3,
    )


def _whole(flags: Flags, default: int, *names: str, least: int = 0) -> int:
    number = flags.user_number(*names)
    if number is None:
        return default
    if not number.is_integer() or number < least:
        raise UserError(f"In server.args, {names[0]} needs a whole number of at least {least}.")
    return int(number)
