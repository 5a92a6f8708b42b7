"""vLLM's cache: chained hashes of whole blocks. The least recently freed go first, and of one request its tail."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from prefixbench.caches.base import CacheModel, Match
from prefixbench.caches.block_states import BlockStates
from prefixbench.core.prefix import Tokens

# A block of the full layers is named by the hash of all tokens up to its end. A long prompt has thousands of them, so
# the loops over blocks do as little as they can.
Block = int


def _state(block: Block) -> Block:
    """Names the block of the window or recurrent layers at the same position."""
    return ~block


@dataclass
class _Running:
    hashes: list[Block]  # by position; position 0 is the empty prefix
    inserted: int  # it holds the blocks of the full layers up to this position
    states: dict[Block, None] = field(default_factory=dict)  # the others that it holds, in the order of position
    unnamed: int = 0  # blocks of the pool that it has been given, and has not yet inserted


class Blocks(CacheModel):
    """`capacity_tokens` is the pool's blocks times their size. All groups of layers share that pool."""

    def __init__(self, block_tokens: int, capacity_tokens: int, states: BlockStates | None = None) -> None:
        self.block_tokens, self.capacity_tokens, self.states = block_tokens, capacity_tokens, states
        self._full_cost, self._state_cost = states.groups() if states else (1, 0)
        self._free: OrderedDict[Block, int] = OrderedDict()  # each with the pool's blocks that it takes
        self._holders: dict[Block, int] = {}
        self._running: dict[Match, _Running] = {}
        self._latest: dict[Match, list[Block]] = {}  # the hashes of the last hit, which `hold` needs next
        self._free_blocks = self._busy_blocks = 0

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        prompt, size = prompt if reuse else self._salted(prompt), self.block_tokens
        hashes, block, free, holders = [0], 0, self._free, self._holders
        for start in range(0, len(prompt) - size, size):
            block = hash((block, prompt[start : start + size]))
            if block not in free and block not in holders:
                break
            hashes.append(block)
        common = hit = len(hashes) - 1
        if self.states:
            while not all(block in free or block in holders for block in self._needed_states(hashes, hit)):
                hit -= 1
        match = Match(prompt, hit * size, common * size, state_tokens=hit * size if self.states and hit else None)
        self._latest = {match: hashes[: hit + 1]}
        return match

    def hold(self, match: Match, total_tokens: int) -> bool:
        running = self._running.get(match)
        found: list[Block] = []
        found_states: list[Block] = []
        if running is None:
            running = _Running(self._latest.get(match, [0]), inserted=match.cached_tokens // self.block_tokens)
            self._extend(running.hashes, match.prompt, match.cached_tokens)
            found, found_states = running.hashes[1:], self._needed_states(running.hashes, running.inserted)
        new_blocks = math.ceil(total_tokens / self.block_tokens) - running.inserted
        wanted = new_blocks * self._full_cost
        if self.states:
            wanted += self.states.working_blocks(new_blocks, self.block_tokens) * self._state_cost
        more = max(0, wanted - running.unnamed)
        pool_blocks = self.capacity_tokens // self.block_tokens
        if any(other is not match for other in self._running):
            newly_held = self._unheld(found) * self._full_cost + self._unheld(found_states) * self._state_cost
            if self._busy_blocks + newly_held + more > pool_blocks:
                return False
        self._running[match] = running
        self._take(running, found, found_states)
        running.unnamed += more
        self._busy_blocks += more
        while self._free and self._free_blocks + self._busy_blocks > pool_blocks:
            self._free_blocks -= self._free.popitem(last=False)[1]
        return True

    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        running = self._running[match]
        self._extend(running.hashes, tokens, len(tokens))
        computed = len(running.hashes) - 1
        blocks, states = running.hashes[running.inserted + 1 :], []
        if self.states:
            positions = self.states.saved(match, computed, self.block_tokens, finished)
            saved = (_state(running.hashes[position]) for position in positions)
            states = [block for block in saved if block not in running.states]
        named = min(running.unnamed, len(blocks) * self._full_cost + len(states) * self._state_cost)
        running.inserted, running.unnamed = computed, running.unnamed - named
        self._busy_blocks -= named
        self._take(running, blocks, states)

    def release(self, match: Match) -> None:
        running = self._running.pop(match)
        self._busy_blocks -= running.unnamed
        # States that the request has moved past are freed first, and its last ones after the full layers.
        states, last_states = list(reversed(running.states)), set(self._needed_states(running.hashes, running.inserted))
        self._let_go([block for block in states if block not in last_states], self._state_cost)
        self._let_go(running.hashes[:0:-1], self._full_cost)
        self._let_go([block for block in states if block in last_states], self._state_cost)
        if self.states and self.states.is_recurrent and self.states.rules.recent_states:
            free_states = [block for block in map(_state, running.hashes) if block in self._free]
            for block in free_states[: -self.states.rules.recent_states]:
                self._free.move_to_end(block, last=False)

    def room_tokens(self, requests: int) -> float:
        idle_blocks = self.capacity_tokens // self.block_tokens - self._busy_blocks
        return idle_blocks // (self._full_cost + self._state_cost) // requests * self.block_tokens

    def _needed_states(self, hashes: list[Block], position: int) -> list[Block]:
        if not self.states:
            return []
        return [_state(hashes[each]) for each in self.states.needed(position, self.block_tokens)]

    def _unheld(self, blocks: list[Block]) -> int:
        return len(blocks) - sum(map(self._holders.__contains__, blocks))

    def _extend(self, hashes: list[Block], tokens: Tokens, end: int) -> None:
        size, block = self.block_tokens, hashes[-1]
        for start in range((len(hashes) - 1) * size, end - size + 1, size):
            block = hash((block, tokens[start : start + size]))
            hashes.append(block)

    def _take(self, running: _Running, full_blocks: list[Block], states: list[Block]) -> None:
        running.states.update(dict.fromkeys(states))
        holders, take_free = self._holders, self._free.pop
        for blocks, cost in ((full_blocks, self._full_cost), (states, self._state_cost)):
            held_before, reused_blocks = len(holders), 0
            for block in blocks:
                if block in holders:
                    holders[block] += 1
                else:
                    holders[block] = 1
                    reused_blocks += take_free(block, 0)
            self._free_blocks -= reused_blocks
            self._busy_blocks += (len(holders) - held_before) * cost

    def _let_go(self, blocks: list[Block], cost: int) -> None:
        holders, free, held_before = self._holders, self._free, len(self._holders)
        for block in blocks:
            others = holders.pop(block) - 1
            if others:
                holders[block] = others
            else:
                free[block] = cost
        freed_blocks = (held_before - len(holders)) * cost
        self._busy_blocks -= freed_blocks
        self._free_blocks += freed_blocks
