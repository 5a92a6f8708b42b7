"""llama.cpp's cache: each slot holds one sequence, and the host cache holds those that slots gave up."""

from dataclasses import replace
from typing import NamedTuple

from prefixbench.caches.base import CacheModel, Match
from prefixbench.caches.checkpoints import Checkpoints, Sequence
from prefixbench.core.prefix import Tokens, common_prefix, hit_tokens

LEAST_RESTORED_SHARE = 0.25


class _Start(NamedTuple):
    """What `match` has decided, for `hold` to carry out."""

    match: Match
    slot: int
    swaps: bool  # the slot's sequence goes to the host cache
    restored: Sequence | None
    kept: Sequence


class Slots(CacheModel):
    def __init__(
        self, slots: int, host_tokens: int, least_similarity: float = 0.1, checkpoints: Checkpoints | None = None
    ) -> None:
        self.slots, self.host_tokens, self.least_similarity = slots, host_tokens, least_similarity
        self.checkpoints = checkpoints
        self._held = [checkpoints.empty() if checkpoints else Sequence()] * slots
        self._oldest_first = list(reversed(range(slots)))
        self._saved: list[Sequence] = []
        self._running: dict[Match, int] = {}  # each request's slot
        self._start: _Start | None = None

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        slot, swaps = self._choose(prompt) if slot is None else (slot % self.slots, False)
        restored = self._best_saved(self._held[slot], prompt) if swaps else None
        held = self._held[slot].loaded(restored) if restored else self._held[slot]
        shared = common_prefix(held.tokens, prompt) if reuse else 0
        kept = self.checkpoints.rolled_back(held, shared) if self.checkpoints else Sequence(prompt[:shared])
        cached = hit_tokens(len(kept.tokens), len(prompt))
        match = Match(
            prompt,
            cached,
            common_tokens=hit_tokens(shared, len(prompt)),
            state_tokens=cached if self.checkpoints and cached else None,
            offloaded_tokens=cached if restored else 0,
            slot=slot,
        )
        self._start = _Start(match, slot, swaps, restored, replace(kept, tokens=prompt[:cached]))
        return match

    def hold(self, match: Match, total_tokens: int) -> bool:
        if match in self._running:
            return True  # a slot has room for a whole context
        start = self._start
        if start is None or start.match is not match:
            raise RuntimeError("Only the latest match can be held.")
        if start.slot in self._running.values():
            return False
        if start.swaps:
            self._swap(self._held[start.slot], start.restored)
        self._held[start.slot] = start.kept
        self._running[match] = start.slot
        return True

    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        slot = self._running[match]
        if self.checkpoints:
            self._held[slot] = self.checkpoints.advanced(self._held[slot], match.prompt, tokens, match.cached_tokens)
        else:
            self._held[slot] = Sequence(tokens)

    def release(self, match: Match) -> None:
        slot = self._running.pop(match)
        self._oldest_first.remove(slot)
        self._oldest_first.append(slot)

    def _choose(self, prompt: Tokens) -> tuple[int, bool]:
        """Gives the most similar idle slot or else the oldest, and whether the host cache comes into play."""
        busy = set(self._running.values())
        idle = [slot for slot in self._oldest_first if slot not in busy] or self._oldest_first
        shared = {slot: common_prefix(self._held[slot].tokens, prompt) for slot in sorted(idle)}
        slot = max(shared, key=shared.__getitem__)
        if not 0 < self.least_similarity < shared[slot] / len(prompt):
            return idle[0], bool(self.host_tokens)
        return slot, bool(self.host_tokens) and shared[slot] < len(self._held[slot].tokens) / 2

    def _best_saved(self, held: Sequence, prompt: Tokens) -> Sequence | None:
        """An entry must beat the slot both in the tokens shared and in the share of itself that is kept."""
        best, best_shared = None, common_prefix(held.tokens, prompt)
        best_kept = best_shared / len(held.tokens) if held.tokens else -1
        for saved in self._saved:
            shared = common_prefix(saved.tokens, prompt)
            kept = shared / len(saved.tokens)
            if kept >= LEAST_RESTORED_SHARE and kept > best_kept and shared > best_shared:
                best, best_shared, best_kept = saved, shared, kept
        return best

    def _swap(self, held: Sequence, restored: Sequence | None) -> None:
        if held.tokens and not any(saved.tokens.startswith(held.tokens) for saved in self._saved):
            self._saved = [*(saved for saved in self._saved if not held.tokens.startswith(saved.tokens)), held]
        self._saved = [saved for saved in self._saved if saved is not restored]
        while len(self._saved) > 1 and sum(map(self._size_tokens, self._saved)) > self.host_tokens:
            del self._saved[0]

    def _size_tokens(self, saved: Sequence) -> float:
        return self.checkpoints.size_tokens(saved) if self.checkpoints else len(saved.tokens)
