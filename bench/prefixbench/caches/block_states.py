"""Where vLLM saves the states of window and recurrent layers. Positions count whole blocks from the start."""

import math
from dataclasses import dataclass

from prefixbench.caches.base import Match, round_down
from prefixbench.caches.rules import VllmRules
from prefixbench.models.shape import Kind, ModelShape

RUNNING_STATES = 2  # a running request reads one recurrent state while it writes the next


def group_layers(shape: ModelShape) -> int:
    """Gives the layers that one block of the pool spans. vLLM splits the layers of each kind into equal groups."""
    return min(count for count in (shape.full_layers, shape.window_layers, shape.recurrent_layers) if count)


def enlarged_block_tokens(shape: ModelShape, block_tokens: int, value_bytes: int = 2) -> int:
    """Gives the first multiple of the block size at which one layer's block is as large as one layer's state."""
    block_bytes = block_tokens * shape.full_values_per_token * value_bytes
    if shape.kind is not Kind.RECURRENT or not block_bytes:
        return block_tokens
    return block_tokens * math.ceil(shape.layer_state_bytes / block_bytes)


@dataclass(frozen=True)
class BlockStates:
    shape: ModelShape
    rules: VllmRules
    retention_tokens: int | None = 0  # --prefix-cache-retention-interval; None keeps every boundary
    chunk_tokens: int = 2048  # --max-num-batched-tokens
    split_tokens: int | None = None  # prefill stops at multiples of this, if not at those of the block size

    @property
    def is_recurrent(self) -> bool:
        return self.shape.kind is Kind.RECURRENT

    def groups(self) -> tuple[int, int]:
        """Gives how many of the pool's blocks one position takes: in the full layers, and in the others."""
        other_layers, size = self.shape.recurrent_layers or self.shape.window_layers, group_layers(self.shape)
        return math.ceil(self.shape.full_layers / size), math.ceil(other_layers / size)

    def needed(self, position: int, block_tokens: int) -> range:
        """Gives the positions whose saved blocks a hit at `position` needs."""
        span = 1 if self.is_recurrent else math.ceil((self.shape.window_tokens - 1) / block_tokens)
        return range(max(1, position - span + 1), position + 1)

    def working_blocks(self, new_blocks: int, block_tokens: int) -> int:
        """Gives the most positions that these layers occupy at once while `new_blocks` are computed."""
        if self.is_recurrent:
            return min(new_blocks, RUNNING_STATES)
        return min(new_blocks, math.ceil((self.shape.window_tokens - 1 + self.chunk_tokens) / block_tokens))

    def saved(self, match: Match, computed: int, block_tokens: int, finished: bool) -> list[int]:
        """Gives the positions past its hit that a request has saved, once it has computed `computed` blocks."""
        hit, prompt_end = match.cached_tokens // block_tokens, len(match.prompt) // block_tokens
        # A junction is where the full layers matched beyond the hit.
        junction = match.common_tokens // block_tokens if self.shape.full_layers else 0
        points = {(len(match.prompt) - 1) // block_tokens, junction}
        if self.rules.saves_prompt_end:
            points.add(prompt_end)
        if self.is_recurrent and self.rules.saves_output_state and finished and computed > prompt_end:
            points.add(computed)
        if self.retention_tokens != 0:
            step = max(1, (self.retention_tokens or 0) // block_tokens)
            points.update(range(step, computed + step, step))
        if self.is_recurrent:  # a state exists only where a step of the scheduler ends: after a chunk, or in decoding
            prefilled = {math.ceil(end / block_tokens) for end in self._chunk_ends(match, block_tokens)}
            points = {point for point in points if point in prefilled or point > prompt_end}
        positions = {position for point in points for position in self.needed(point, block_tokens)}
        return sorted(position for position in positions if hit < position <= computed)

    def _chunk_ends(self, match: Match, block_tokens: int) -> list[int]:
        split, prompt_tokens = self.split_tokens or block_tokens, len(match.prompt)
        chunk_tokens = max(split, round_down(self.chunk_tokens, split))
        ends, end = [], match.cached_tokens
        for stop in (match.common_tokens, round_down(prompt_tokens - 1, split), prompt_tokens):
            while end < stop:
                end = min(stop, end + chunk_tokens)
                ends.append(end)
        return ends
