"""How SGLang shares a step: it either computes prompts or decodes, and prompts go first."""

from prefixbench.engines.modelling import UNLIMITED_TOKENS
from prefixbench.engines.scheduling import Batching
from prefixbench.engines.user_flags import UserFlags

USUAL_RUNNING = 2048
RESERVED_OUTPUT_SHARE = 0.7  # SGLANG_INIT_NEW_TOKEN_RATIO


def chunk_tokens(flags: UserFlags, on_gpu: bool) -> int:
    given = flags.whole(8192 if on_gpu else 4096, "--chunked-prefill-size", least=-1)
    return given if given > 0 else UNLIMITED_TOKENS


def batching(flags: UserFlags, on_gpu: bool, slots: int | None) -> Batching:
    return Batching(
        step_tokens=chunk_tokens(flags, on_gpu),
        most_running=flags.whole(slots or USUAL_RUNNING, "--max-running-requests", least=1),
        prefills_apart=not flags.has("--enable-mixed-chunk"),
        reserved_output_share=RESERVED_OUTPUT_SHARE,
    )
