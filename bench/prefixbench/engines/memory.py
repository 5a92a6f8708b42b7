"""Whether a model and its cache fit a GPU or a Mac, by arithmetic."""

import math
from dataclasses import dataclass

from prefixbench.caches.checkpoints import VALUE_BYTES
from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.engines.setup import DEFAULT_CONTEXT, Setup
from prefixbench.models.defaults import GIB, known_shape
from prefixbench.models.shape import ModelShape

CONTEXT_STEP_TOKENS = 1024
# For each value, with the scales of its block.
GGUF_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}
GGUF_BITS["iq4_nl"] = GGUF_BITS["q4_0"]


def gguf_weight_bytes(parameters: int, quantization: str) -> int:
    return int(parameters * GGUF_BITS[quantization] / 8)


def sequence_bytes(shape: ModelShape, full_tokens: int, window_tokens: int) -> int:
    """Gives the cache of one sequence, of which the full layers and the window layers keep so many tokens."""
    full_bytes = full_tokens * shape.full_bytes_per_token(VALUE_BYTES)
    return full_bytes + window_tokens * shape.window_bytes_per_token(VALUE_BYTES) + shape.state_bytes


def own_gpu_ids(setup: Setup) -> list[str]:
    """Replicas divide the GPUs among them, or share them if there are too few."""
    ids = hardware.gpu_ids()
    if not ids:
        return []
    each = max(1, len(ids) // setup.replicas)
    first = setup.replica * each % len(ids)
    return ids[first : first + each]


def own_cards(setup: Setup) -> list[hardware.Card]:
    return [card for card in map(hardware.card, own_gpu_ids(setup)) if card]


def sharers(setup: Setup) -> int:
    """Gives the number of replicas on one device."""
    devices = len(hardware.gpu_ids()) if setup.device == "cuda" else 1
    return math.ceil(setup.replicas / max(1, devices))


def free_bytes(setup: Setup, gpus: int = 1) -> int | None:
    """Gives one replica's memory, on so many of its GPUs or on a Mac. It is None where that is unknown."""
    if setup.device == "metal":
        return hardware.metal_bytes() // sharers(setup)
    cards = own_cards(setup)[:gpus] if setup.device == "cuda" else []
    return sum(card.free_bytes for card in cards) // sharers(setup) if cards else None


@dataclass(frozen=True)
class Demand:
    """What a launch asks of memory."""

    model: str
    shape: ModelShape
    weight_bytes: int
    context: int
    sequences: int  # that each have a whole context set aside
    sets_cache: bool  # server.cache_tokens decides the size

    def cache_bytes(self, context: int) -> int:
        return self.sequences * sequence_bytes(self.shape, context, min(context, self.shape.window_tokens))

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes(self.context)


def demand_of(setup: Setup) -> Demand | None:
    """Fetches nothing for a default model. Gives None for a model whose sizes cannot be read."""
    config, name = setup.config, setup.model_name
    shape = known_shape(name)
    if shape:
        context, weight_bytes = config.context or DEFAULT_CONTEXT[setup.device], shape.weight_bytes
    else:
        model, context = setup.model, setup.context
        try:
            shape = model.shape
        except UserError:
            return None
        weight_bytes = shape.weight_bytes
        if setup.facts.reads_gguf and not model.is_gguf and shape.parameters:
            weight_bytes = gguf_weight_bytes(shape.parameters, config.quantization)
    if not weight_bytes:
        return None
    if config.cache_tokens:
        return Demand(name, shape, weight_bytes, config.cache_tokens, 1, sets_cache=True)
    sequences = (config.slots or 1) if setup.facts.has_slots else 1
    return Demand(name, shape, weight_bytes, context, sequences, sets_cache=False)


def require_fit(setup: Setup, demand: Demand, room_bytes: int) -> None:
    """`room_bytes` is what the engine can give to the weights and the cache."""
    if demand.total_bytes <= room_bytes:
        return
    sizes = range(CONTEXT_STEP_TOKENS, demand.context, CONTEXT_STEP_TOKENS)
    fitting = [size for size in sizes if demand.weight_bytes + demand.cache_bytes(size) <= room_bytes]
    fixes = ["choose a smaller or quantised --model"]
    if fitting:
        fixes.insert(0, f"set server.{'cache_tokens' if demand.sets_cache else 'context'} to {fitting[-1]} or less")
    if demand.sequences > 1:
        fixes.append("lower server.slots and load.concurrency")
    if not setup.facts.reads_gguf and len(own_cards(setup)) > 1:
        fixes.append("use more GPUs with --tensor-parallel-size in server.args")
    if sharers(setup) > 1:
        fixes.append("lower server.replicas")
    if any(card.free_bytes < card.total_bytes - GIB for card in own_cards(setup)):
        fixes.append("stop the other programs on the GPU")
    tokens = f"{demand.sequences} × {demand.context:,}" if demand.sequences > 1 else f"{demand.context:,}"
    raise UserError(
        f"{demand.model} needs about {demand.weight_bytes / GIB:.1f} GiB for its weights and "
        f"{demand.cache_bytes(demand.context) / GIB:.1f} GiB for {tokens} tokens, and {setup.facts.name} has "
        f"{max(0, room_bytes) / GIB:.1f} GiB for both here: {', or '.join(fixes)}."
    )
