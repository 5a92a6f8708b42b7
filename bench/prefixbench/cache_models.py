"""Models of the three kinds of prefix cache. Each serves one request at a time."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from prefixbench.prefix import PrefixTree, Tokens, common_prefix


class CacheModel(Protocol):
    def serve(self, prompt: Tokens, output: Tokens, slot: int | None, reuse: bool) -> tuple[int, int | None]:
        """The cached tokens and the slot. `output` lacks the last generated token, which is never computed."""


def hit_tokens(shared_tokens: int, prompt_tokens: int, block_tokens: int = 1) -> int:
    """Every engine computes the prompt's last token anew, and reuses only whole blocks."""
    return min(shared_tokens, prompt_tokens - 1) // block_tokens * block_tokens


_SALT = 0x110000  # counts down through the code points that no vocabulary reaches


@dataclass
class _Salted:
    _requests: int = field(default=0, init=False)

    def _keyed(self, prompt: Tokens, reuse: bool) -> Tokens:
        self._requests += 1
        return prompt if reuse else chr(_SALT - 1 - self._requests % 0x10000) + prompt[1:]


@dataclass
class Blocks(_Salted):
    """vLLM: chained hashes of whole blocks. The least recently freed go first, and of one request its tail."""

    block_tokens: int
    capacity_tokens: int
    _free: OrderedDict[int, None] = field(default_factory=OrderedDict, init=False)

    def serve(self, prompt: Tokens, output: Tokens, slot: int | None, reuse: bool) -> tuple[int, None]:
        tokens, size = self._keyed(prompt, reuse) + output, self.block_tokens
        chain = [0]
        for start in range(0, len(tokens) - size + 1, size):
            chain.append(hash((chain[-1], tokens[start : start + size])))
        hits = 0
        while hits < (len(prompt) - 1) // size and chain[hits + 1] in self._free:
            hits += 1
            del self._free[chain[hits]]
        room = self.capacity_tokens // size + len(tokens) // -size
        while len(self._free) > max(0, room):
            self._free.popitem(last=False)
        for block in reversed(chain[1:]):
            self._free[block] = None
            self._free.move_to_end(block)
        return hits * size, None


@dataclass
class Radix(_Salted):
    """SGLang: a radix tree that loses its least recently used leaves."""

    page_tokens: int
    capacity_tokens: int
    _tree: PrefixTree = field(default_factory=PrefixTree, init=False)

    def serve(self, prompt: Tokens, output: Tokens, slot: int | None, reuse: bool) -> tuple[int, None]:
        prompt, page = self._keyed(prompt, reuse), self.page_tokens
        cached = self._tree.touch(prompt[:-1], self._requests)[0] // page * page
        self._tree.shrink(self.capacity_tokens - (len(prompt) + len(output) - cached), self._requests)
        for tokens in (prompt, prompt + output):
            self._tree.add(tokens[: len(tokens) // page * page], self._requests)
        return cached, None


@dataclass
class Slots:
    """llama.cpp: each slot holds one sequence, and the host cache holds those that slots gave up."""

    slots: int
    host_tokens: int
    least_similarity: float = 0.1

    def __post_init__(self) -> None:
        self._held = [""] * self.slots
        self._oldest_first = list(reversed(range(self.slots)))
        self._saved: list[Tokens] = []

    def serve(self, prompt: Tokens, output: Tokens, slot: int | None, reuse: bool) -> tuple[int, int]:
        slot = self._choose(prompt) if slot is None else slot % self.slots
        cached = hit_tokens(common_prefix(self._held[slot], prompt), len(prompt)) if reuse else 0
        self._held[slot] = prompt + output
        self._oldest_first.remove(slot)
        self._oldest_first.append(slot)
        return cached, slot

    def _choose(self, prompt: Tokens) -> int:
        shared = [common_prefix(held, prompt) for held in self._held]
        slot = shared.index(max(shared))
        similar = self.least_similarity > 0 and shared[slot] / len(prompt) > self.least_similarity
        if not similar:
            slot = self._oldest_first[0]
        if self.host_tokens and (not similar or shared[slot] < len(self._held[slot]) / 2):
            self._swap(slot, prompt)
        return slot

    def _swap(self, slot: int, prompt: Tokens) -> None:
        held = self._held[slot]
        if held and not any(saved.startswith(held) for saved in self._saved):
            self._saved = [*(saved for saved in self._saved if not held.startswith(saved)), held]
        best, best_shared = None, common_prefix(held, prompt)
        best_kept = best_shared / len(held) if held else -1
        for saved in self._saved:
            shared = common_prefix(saved, prompt)
            if (kept := shared / len(saved)) >= 0.25 and kept > best_kept and shared > best_shared:
                best, best_shared, best_kept = saved, shared, kept
        if best:
            self._saved.remove(best)
            self._held[slot] = best
        while len(self._saved) > 1 and sum(map(len, self._saved)) > self.host_tokens:
            del self._saved[0]
