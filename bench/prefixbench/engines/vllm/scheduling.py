"""How vLLM shares a step: running requests first, then waiting ones in the order of arrival."""

from prefixbench.caches.block_states import BlockStates
from prefixbench.engines.scheduling import Batching
from prefixbench.engines.user_flags import UserFlags

GPU_RUNNING, CPU_RUNNING = 256, 128


def batching(flags: UserFlags, on_gpu: bool, slots: int | None) -> Batching:
    usual_running = GPU_RUNNING if on_gpu else CPU_RUNNING
    return Batching(
        step_tokens=flags.whole(BlockStates.chunk_tokens, "--max-num-batched-tokens", least=1),
        most_running=flags.whole(slots or usual_running, "--max-num-seqs", least=1),
        shares_within_step=True,
    )
