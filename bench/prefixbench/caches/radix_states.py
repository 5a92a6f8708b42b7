"""Where SGLang keeps the tokens of window layers, and where it saves the states of recurrent ones."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from prefixbench.caches.base import Match, round_down
from prefixbench.core.prefix import Node

PREFILL_GRID_TOKENS = 64  # prefill can give a recurrent state only at multiples of this
DECODE_FREES_EVERY_TOKENS = 128


class Saved(NamedTuple):
    """The tokens that window layers keep. A recurrent state lies at the end."""

    start: int
    end: int


@dataclass(frozen=True)
class Windows:
    window_tokens: int
    chunk_tokens: int = 8192  # --chunked-prefill-size
    pool_ratio: float = 0.8  # --swa-full-tokens-ratio

    @property
    def _earlier_tokens(self) -> int:
        """SGLang does not count the newest token as part of the window."""
        return self.window_tokens - 1

    def hit_tokens(self, path: list[Node]) -> int:
        """Gives the last point with an unbroken window behind it, or an unbroken path from the start."""
        hit, length, unbroken = 0, 0, math.inf
        for node in path:
            length += len(node.edge)
            unbroken = unbroken + len(node.edge) if node.has_window else 0
            if unbroken >= self._earlier_tokens:
                hit = length
        return hit

    def saved(self, match: Match, start: int, end: int, page_tokens: int, finished: bool) -> list[Saved]:
        """Gives what a request keeps as it computes from `start` to `end`."""
        prompt_tokens = len(match.prompt)
        if start >= round_down(prompt_tokens, page_tokens) and end > prompt_tokens:
            decoded_tokens = round_down(end - prompt_tokens, DECODE_FREES_EVERY_TOKENS)
            freed = prompt_tokens + decoded_tokens - 1 - self._earlier_tokens
            return [Saved(max(start, round_down(freed, page_tokens)), end)]
        saved, inserted = [], start
        for chunk_end in [*range(start + self.chunk_tokens, end, self.chunk_tokens), end]:
            stops = [chunk_end]
            if inserted < match.common_tokens <= chunk_end:
                # A miss saves the window at the fork. The rest of the chunk waits for the next one.
                stops = [match.common_tokens, end] if chunk_end == end else [match.common_tokens]
            for stop in stops:
                frontier = stop
                if finished and chunk_end == end:  # a request that ends with its prefill keeps its whole last chunk
                    frontier = start + round_down(end - start - 1, self.chunk_tokens)
                freed = round_down(frontier - 1 - self._earlier_tokens, page_tokens)
                saved.append(Saved(max(inserted, freed), round_down(stop, page_tokens)))
                inserted = saved[-1].end
        return saved


@dataclass(frozen=True)
class States:
    exact_end: bool  # --mamba-radix-cache-strategy no_buffer
    most_states: int | None = None  # --max-mamba-cache-size
    track_tokens: int = 256  # --mamba-track-interval
    chunk_tokens: int = 8192  # --chunked-prefill-size
    saves_chunks: bool = False  # --hybrid-cache-checkpoints-level 3

    def hit_tokens(self, path: list[Node]) -> int:
        """Gives the last point that has a state."""
        hit, length = 0, 0
        for node in path:
            length += len(node.edge)
            if node.has_state:
                hit = length
        return hit

    def saved(self, match: Match, start: int, end: int, page_tokens: int, finished: bool) -> list[Saved]:
        """Gives the states that a request saves as it computes from `start` to `end`."""
        prompt_tokens, grid = len(match.prompt), max(PREFILL_GRID_TOKENS, page_tokens)
        points = set() if self.exact_end else {round_down(match.common_tokens, grid)}
        if self.saves_chunks:
            points.update(range(match.cached_tokens + self.chunk_tokens, prompt_tokens, self.chunk_tokens))
            points.add(prompt_tokens if self.exact_end else round_down(prompt_tokens, grid))
        if finished and self.exact_end:
            points.add(end)
        elif finished:
            tracked = round_down(end, self.track_tokens)
            points.add(tracked if tracked > prompt_tokens else round_down(prompt_tokens, grid))
        return [Saved(point, point) for point in sorted(points) if match.cached_tokens < point <= end]
