"""The buffer in which a slot of llama.cpp keeps the tokens of its window layers.

It is a ring only until the first rollback. After that, its cells are out of order, and a write may throw away more
old tokens than it needs room for. So the cells are followed one by one.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

EMPTY = -1
Positions = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class WindowBuffer:
    window_tokens: int
    cells: Positions  # the position of the token in each cell
    head: int = 0  # the cell at which the search for room begins

    @classmethod
    def empty(cls, window_tokens: int, size: int) -> Self:
        return cls(window_tokens, np.full(size, EMPTY))

    @property
    def positions(self) -> Positions:
        """The tokens that it holds, in the order in which they are saved."""
        return np.extract(self.cells != EMPTY, self.cells)

    @property
    def first(self) -> int:
        """The earliest token that it holds, or 0 if it is empty."""
        positions = self.positions
        return int(positions.min()) if len(positions) else 0

    @cached_property
    def size_tokens(self) -> int:
        return len(self.positions)

    def window_alone(self) -> Self:
        """Removes the tokens that lie behind the window of the latest one."""
        return replace(self, cells=np.where(self.cells <= self.cells.max() - self.window_tokens, EMPTY, self.cells))

    def cut(self, end: int) -> Self:
        """Removes the tokens from `end` on."""
        removed = self.cells >= end
        if not removed.any():
            return self
        return replace(self, cells=np.where(removed, EMPTY, self.cells), head=min(self.head, int(removed.argmax())))

    def loaded(self, saved: "WindowBuffer") -> Self:
        """Replaces its tokens with those of a checkpoint, or of an entry of the host cache."""
        return self.cut(0)._written(saved.positions)

    def computed(self, start: int, end: int, step_tokens: int) -> Self:
        """Adds the tokens from `start` to `end`, so many at a time."""
        buffer = self
        for position in range(start, end, step_tokens):
            buffer = buffer._written(np.arange(position, min(end, position + step_tokens)))
        return buffer

    def decoded(self, start: int, end: int) -> Self:
        """Does what `computed` does with one token at a time, without a pass over all cells for each."""
        if start >= end:
            return self
        cells, head = self.cells.tolist(), self.head
        held = deque(np.sort(self.positions).tolist())
        dropped_through = EMPTY
        for position in range(start, end):
            head = 0 if head > len(held) + 2 else head % len(cells)
            usable_through = max(dropped_through, (held[-1] if held else EMPTY) + 1 - self.window_tokens)
            while cells[head] > usable_through:
                head = (head + 1) % len(cells)
            dropped_through = max(dropped_through, cells[head])
            while held and held[0] <= dropped_through:
                held.popleft()
            held.append(position)
            cells[head] = position
            head += 1
        written = np.array(cells)
        return replace(self, cells=np.where(written <= dropped_through, EMPTY, written), head=head)

    def _written(self, positions: Positions) -> Self:
        """Takes the next cells that are empty or behind the window. Tokens older than an overwritten one go too."""
        if not len(positions):
            return self
        cells = self.cells
        head = 0 if self.head > len(self.positions) + 2 * len(positions) else self.head
        usable = np.flatnonzero((cells == EMPTY) | (cells <= cells.max() + 1 - self.window_tokens))
        chosen = np.concatenate([usable[usable >= head], usable[usable < head]])[: len(positions)]
        cells = np.where(cells <= cells[chosen].max(), EMPTY, cells)
        cells[chosen] = positions
        return replace(self, cells=cells, head=int(chosen[-1]) + 1)
