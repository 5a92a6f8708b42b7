"""Hit rate against capacity for a trace of block hashes: every LRU capacity from one pass."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prefixbench.logs.block_trace import read_trace

USUAL_STEPS = 8


class _Stack:
    """The LRU stack, as a mark at each block's latest use. Sums by chunk make a depth cost the root of its length."""

    def __init__(self, uses: int) -> None:
        self._shift = max(6, uses.bit_length() // 2 + 1)
        self._marks = bytearray(uses)
        self._chunks = [0] * ((uses >> self._shift) + 1)

    def depth(self, use: int) -> int:
        chunk = (use >> self._shift) + 1
        return self._marks.count(1, use, chunk << self._shift) + sum(self._chunks[chunk:])

    def flip(self, start: int, end: int, mark: bool) -> None:
        self._marks[start:end] = (b"\1" if mark else b"\0") * (end - start)
        while start < end:
            chunk = start >> self._shift
            stop = min(end, (chunk + 1) << self._shift)
            self._chunks[chunk] += stop - start if mark else start - stop
            start = stop


def capacity_curve(
    path: str | Path,
    capacities_blocks: Sequence[int] = (),
    note: Callable[[str], None] = lambda text: print(text, file=sys.stderr),
) -> list[dict[str, Any]]:
    """In file order: a hit is a leading run of resident blocks; then all are touched; then the cache evicts."""
    trace = read_trace(Path(path), note)
    total, size = sum(len(row.hash_ids) for row in trace.rows), trace.block_tokens
    stack, start = _Stack(total), 0
    last_use: dict[int | str, int] = {}
    blocks_at: Counter[int] = Counter()  # the least capacity at which they hit → blocks
    short_at: Counter[int] = Counter()  # → tokens that partial last blocks lack
    for row in trace.rows:
        ids, depth, position = row.hash_ids, 0, 0
        uses = list(map(last_use.get, ids))
        known = uses.index(None) if uses[-1] is None or None in uses else len(ids)
        runs: list[tuple[int, int]] = []
        # Blocks that were last used together lie one above the other, so the first of each run decides.
        while position < known:
            first, use = position, uses[position] or 0
            while (position := position + 1) < known and uses[position] == use + position - first:
                pass
            depth = max(depth, stack.depth(use))
            blocks_at[depth] += position - first
            runs.append((use, use + position - first))
        if known == len(ids):
            short_at[depth] += size * len(ids) - row.input_length
        end = start + len(ids)
        last_use.update(zip(ids, range(start, end), strict=True))
        stack.flip(start, end, True)
        if uses.count(None) != len(ids) - known or len(set(ids)) < len(ids):  # ids that are not chained hashes
            stale = {use for use in uses if use is not None} | set(range(start, end)) - set(map(last_use.get, ids))
            runs = [(use, use + 1) for use in stale if use is not None]
        for run in runs:
            stack.flip(*run, False)
        start = end
    rows, input_tokens = [], sum(row.input_length for row in trace.rows)
    for capacity in capacities_blocks or sorted({max(1, len(last_use) >> step) for step in range(USUAL_STEPS)}):
        blocks, short = (sum(n for depth, n in at.items() if depth <= capacity) for at in (blocks_at, short_at))
        rates = {"block_hit_rate": blocks / total, "token_hit_rate": (blocks * size - short) / input_tokens}
        rows.append({"capacity_blocks": capacity, "policy": "lru", **rates})
    return rows
