"""The settings of vLLM that a launch and its model share."""

import math
from dataclasses import replace

from prefixbench.caches import rules
from prefixbench.caches.block_states import BlockStates, enlarged_block_tokens
from prefixbench.engines.setup import Setup
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models.shape import Kind, ModelShape

CPU_CACHE_GIB = 2
CPU_BLOCK_TOKENS = 128
SMALL_BLOCK_TOKENS = 32  # the smallest that both the CPU and the CUDA backends take


def _is_recurrent(setup: Setup) -> bool:
    return setup.model.needs_checkpoints and setup.model.shape.kind is Kind.RECURRENT


def cpu_dtype(setup: Setup) -> str:
    """The CPU kernels for recurrent layers take only bfloat16."""
    return "bfloat16" if _is_recurrent(setup) else "float32"


def state_dtype(setup: Setup) -> str | None:
    """Gives the --mamba-ssm-cache-dtype that we set. Left to itself, vLLM would choose by the kind of CPU."""
    return "float32" if setup.device != "cuda" and _is_recurrent(setup) else None


def with_stored_state(shape: ModelShape, user_flags: UserFlags, on_gpu: bool) -> ModelShape:
    """Gives the shape with a recurrent state of the size that vLLM stores, which decides the size of its blocks."""
    given = user_flags.value("--mamba-ssm-cache-dtype") or "auto"
    if given == "float32" or (given == "auto" and (shape.asks_for_32_bit_state or not on_gpu)):
        return shape
    matrix_bytes = shape.layer_state_bytes - shape.layer_16_bit_state_bytes
    state_bytes = matrix_bytes // 2 + shape.layer_16_bit_state_bytes
    return replace(shape, layer_state_bytes=state_bytes, layer_16_bit_state_bytes=state_bytes)


def cpu_value_bytes(setup: Setup) -> int:
    return 4 if (setup.flags.value("--dtype") or cpu_dtype(setup)) == "float32" else 2


def cpu_cache_gib(setup: Setup) -> int:
    needed_bytes = (setup.config.cache_tokens or setup.context) * setup.model.kv_bytes_per_token(4)
    return max(CPU_CACHE_GIB, needed_bytes // 2**30 + 1)


def given_block_tokens(setup: Setup) -> int | None:
    """Gives the --block-size that we set, if any. vLLM may then enlarge it."""
    if setup.device != "cuda" and _is_recurrent(setup):
        return CPU_BLOCK_TOKENS  # without the flag, most prompts would save no state
    return SMALL_BLOCK_TOKENS if setup.config.cache_tokens else None


def pool_blocks(setup: Setup) -> int | None:
    """Gives the blocks with which the pool holds one sequence of `cache_tokens`, if that is set."""
    capacity_tokens = setup.config.cache_tokens
    if not capacity_tokens:
        return None
    block_tokens = setup.flags.whole(given_block_tokens(setup) or SMALL_BLOCK_TOKENS, "--block-size", least=1)
    if not setup.model.needs_checkpoints:
        return math.ceil(capacity_tokens / block_tokens)
    shape = with_stored_state(setup.model.shape, setup.flags, setup.device == "cuda")
    block_tokens = enlarged_block_tokens(shape, block_tokens)
    states = block_states(shape, setup.flags, rules.vllm_rules(setup.config.version))
    if states is None:
        return math.ceil(capacity_tokens / block_tokens)
    full_groups, state_groups = states.groups()
    # A window seldom starts on a boundary, and a state is copied before it is written, so each takes one block more.
    state_blocks = states.working_blocks(math.ceil(setup.context / block_tokens), block_tokens) + 1
    return math.ceil(capacity_tokens / block_tokens) * full_groups + state_blocks * state_groups


def block_states(shape: ModelShape, user_flags: UserFlags, chosen: rules.VllmRules) -> BlockStates | None:
    """Gives None where every layer keeps every token."""
    if shape.kind is Kind.PLAIN or (shape.kind is Kind.WINDOW and user_flags.has("--disable-hybrid-kv-cache-manager")):
        return None
    retention = "--prefix-cache-retention-interval"
    return BlockStates(
        shape,
        chosen,
        retention_tokens=None if user_flags.value(retention) == "None" else user_flags.whole(0, retention),
        chunk_tokens=user_flags.whole(BlockStates.chunk_tokens, "--max-num-batched-tokens", least=1),
    )
