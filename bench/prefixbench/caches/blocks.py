"""vLLM's cache: chained hashes of whole blocks. The least recently freed go first, and of one request its tail."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from prefixbench.caches.base import CacheModel, Match
from prefixbench.caches.block_states import BlockStates
from prefixbench.core.prefix import Tokens

Block = tuple[int, bool]  # the hash of all tokens up to its end, and whether window or recurrent layers own it


@dataclass
class _Running:
    hashes: list[int]  # by position; position 0 is the empty prefix
    inserted: int  # the last position whose full layers it holds
    held: dict[Block, None] = field(default_factory=dict)  # in the order of position
    unnamed: int = 0  # blocks of the pool that it has been given, and has not yet inserted


class Blocks(CacheModel):
    """`capacity_tokens` is the pool's blocks times their size. All groups of layers share that pool."""

    def __init__(self, block_tokens: int, capacity_tokens: int, states: BlockStates | None = None) -> None:
        self.block_tokens, self.capacity_tokens, self.states = block_tokens, capacity_tokens, states
        self._full_cost, self._state_cost = states.groups() if states else (1, 0)
        self._free: OrderedDict[Block, None] = OrderedDict()
        self._holders: Counter[Block] = Counter()
        self._running: dict[Match, _Running] = {}
        self._free_blocks = self._busy_blocks = 0

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        prompt, size = prompt if reuse else self._salted(prompt), self.block_tokens
        hashes = [0]
        for start in range(0, len(prompt) - size, size):
            following = hash((hashes[-1], prompt[start : start + size]))
            if not self._has((following, False)):
                break
            hashes.append(following)
        common = hit = len(hashes) - 1
        if not self.states:
            return Match(prompt, hit * size, common * size)
        while not all(self._has((hashes[position], True)) for position in self.states.needed(hit, size)):
            hit -= 1
        return Match(prompt, hit * size, common * size, state_tokens=hit * size or None)

    def hold(self, match: Match, total_tokens: int) -> bool:
        running, found = self._running.get(match), []
        if running is None:
            running = _Running([0], inserted=match.cached_tokens // self.block_tokens)
            self._extend(running.hashes, match.prompt[: match.cached_tokens])
            found = [(each, False) for each in running.hashes[1:]]
            if self.states:
                found += [(running.hashes[at], True) for at in self.states.needed(running.inserted, self.block_tokens)]
        new_blocks = math.ceil(total_tokens / self.block_tokens) - running.inserted
        wanted = new_blocks * self._full_cost
        if self.states:
            wanted += self.states.working_blocks(new_blocks, self.block_tokens) * self._state_cost
        more = max(0, wanted - running.unnamed)
        pool_blocks = self.capacity_tokens // self.block_tokens
        newly_held = sum(self._cost(block) for block in found if block not in self._holders)
        if self._busy_blocks + newly_held + more > pool_blocks and any(other is not match for other in self._running):
            return False
        self._running[match] = running
        self._take(running, found)
        running.unnamed += more
        self._busy_blocks += more
        while self._free and self._free_blocks + self._busy_blocks > pool_blocks:
            self._free_blocks -= self._cost(self._free.popitem(last=False)[0])
        return True

    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        running = self._running[match]
        self._extend(running.hashes, tokens)
        computed = len(running.hashes) - 1
        blocks = [(each, False) for each in running.hashes[running.inserted + 1 :]]
        if self.states:
            saved = self.states.saved(match, computed, self.block_tokens, finished)
            blocks += [(running.hashes[position], True) for position in saved]
        blocks = [block for block in blocks if block not in running.held]
        named = min(running.unnamed, sum(map(self._cost, blocks)))
        running.inserted, running.unnamed = computed, running.unnamed - named
        self._busy_blocks -= named
        self._take(running, blocks)

    def release(self, match: Match) -> None:
        running = self._running.pop(match)
        self._busy_blocks -= running.unnamed
        order = list(reversed(running.held))
        if self.states:
            # States that the request has moved past are freed first, and its last ones after the full layers.
            latest = self.states.needed(running.inserted, self.block_tokens)
            last_states = {(running.hashes[position], True) for position in latest}
            order.sort(key=lambda block: (block in last_states, not block[1]))
        for block in order:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free[block] = None
                self._busy_blocks -= self._cost(block)
                self._free_blocks += self._cost(block)
        if self.states and self.states.is_recurrent and self.states.rules.recent_states:
            states = [(each, True) for each in running.hashes if (each, True) in self._free]
            for block in states[: -self.states.rules.recent_states]:
                self._free.move_to_end(block, last=False)

    def _has(self, block: Block) -> bool:
        return block in self._free or block in self._holders

    def _cost(self, block: Block) -> int:
        return self._state_cost if block[1] else self._full_cost

    def _extend(self, hashes: list[int], tokens: Tokens) -> None:
        size = self.block_tokens
        for start in range((len(hashes) - 1) * size, len(tokens) - size + 1, size):
            hashes.append(hash((hashes[-1], tokens[start : start + size])))

    def _take(self, running: _Running, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block in self._free:
                del self._free[block]
                self._free_blocks -= self._cost(block)
            if block not in self._holders:
                self._busy_blocks += self._cost(block)
            self._holders[block] += 1
            running.held[block] = None
