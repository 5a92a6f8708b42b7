"""How llama.cpp shares a step: one token for each slot that decodes, and the rest of the batch for prompts."""

from prefixbench.caches.checkpoints import Checkpoints
from prefixbench.engines.scheduling import Batching
from prefixbench.engines.user_flags import UserFlags


def batching(flags: UserFlags, on_gpu: bool, slots: int | None) -> Batching:
    step_tokens = flags.whole(Checkpoints.batch_tokens, "--batch-size", "-b", least=1)
    return Batching(step_tokens, most_running=slots or 1, has_slots=True)
