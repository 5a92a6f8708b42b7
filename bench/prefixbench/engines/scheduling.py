"""The part of an engine that says how its server shares each step among requests."""

from dataclasses import dataclass

from prefixbench.engines.finding import find_part
from prefixbench.engines.user_flags import UserFlags


@dataclass(frozen=True)
class Batching:
    step_tokens: int = 2048  # the most that one step computes
    most_running: int = 1
    prefills_apart: bool = False  # decoding waits while there is a prompt to compute
    shares_within_step: bool = False  # a prompt can reuse what another computes in the same step
    reserved_output_share: float = 0.0  # a request starts only if this much of its output has room too
    has_slots: bool = False  # a request takes a free slot at once, and passes those that wait for a busy one


def batching_of(engine: str, flags: UserFlags, on_gpu: bool, slots: int | None) -> Batching:
    """An engine whose scheduler is not known serves one request at a time."""
    part = find_part(engine, "scheduling")
    batching: Batching = part.batching(flags, on_gpu, slots) if part else Batching()
    return batching
