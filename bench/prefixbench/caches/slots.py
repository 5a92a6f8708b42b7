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
    saved: list[Sequence]  # what the host cache then holds
    kept: Sequence


class Slots(CacheModel):
    """The rules of b9222."""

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
        slot, swaps = self._choose(prompt) if slot is None else self._pinned(prompt, slot % self.slots)
        saved, restored = self._swapped(self._held[slot], prompt) if swaps else (self._saved, None)
        held = self._held[slot].loaded(restored) if restored else self._held[slot]
        shared = common_prefix(held.tokens, prompt) if reuse else 0
        kept = Sequence(prompt[:shared])
        if self.checkpoints:
            kept = self.checkpoints.rolled_back(held, shared, len(prompt))
        cached = hit_tokens(len(kept.tokens), len(prompt))
        match = Match(
            prompt,
            cached,
            common_tokens=hit_tokens(shared, len(prompt)),
            state_tokens=cached if self.checkpoints and cached else None,
            offloaded_tokens=cached if restored else 0,
            slot=slot,
        )
        self._start = _Start(match, slot, saved, replace(kept, tokens=prompt[:cached]))
        return match

    def hold(self, match: Match, total_tokens: int) -> bool:
        if match in self._running:
            return True  # a slot has room for a whole context
        start = self._start
        if start is None or start.match is not match:
            raise RuntimeError("Only the latest match can be held.")
        if start.slot in self._running.values():
            return False
        self._saved = start.saved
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

    def _pinned(self, prompt: Tokens, slot: int) -> tuple[int, bool]:
        return slot, False

    def _swapped(self, held: Sequence, prompt: Tokens) -> tuple[list[Sequence], Sequence | None]:
        """Saves the slot, and takes the best entry for the prompt out. Gives the host cache then, and that entry."""
        saved = self._with(held)
        restored = self._best_of(saved, held, prompt)
        return self._trimmed([each for each in saved if each is not restored]), restored

    def _with(self, held: Sequence) -> list[Sequence]:
        """Gives the host cache with this sequence, which takes the place of any that it continues."""
        if not held.tokens or any(saved.tokens.startswith(held.tokens) for saved in self._saved):
            return self._saved
        return [*(saved for saved in self._saved if not held.tokens.startswith(saved.tokens)), held]

    def _trimmed(self, saved: list[Sequence]) -> list[Sequence]:
        """Leaves out the oldest entries until the rest fit. The newest always stays."""
        size_tokens, first = sum(map(self._size_tokens, saved)), 0
        while first < len(saved) - 1 and size_tokens > self.host_tokens:
            size_tokens -= self._size_tokens(saved[first])
            first += 1
        return saved[first:]

    def _best_of(self, entries: list[Sequence], held: Sequence, prompt: Tokens) -> Sequence | None:
        """An entry must beat the slot both in the tokens shared and in the share of itself that is kept."""
        best, best_shared = None, common_prefix(held.tokens, prompt)
        best_kept = best_shared / len(held.tokens) if held.tokens else -1
        for saved in entries:
            shared = common_prefix(saved.tokens, prompt)
            kept = shared / len(saved.tokens)
            if kept >= LEAST_RESTORED_SHARE and kept > best_kept and shared > best_shared:
                best, best_shared, best_kept = saved, shared, kept
        return best

    def _size_tokens(self, saved: Sequence) -> float:
        return self.checkpoints.size_tokens(saved) if self.checkpoints else len(saved.tokens)


class EagerSlots(Slots):
    """The rules of current builds, which save a slot sooner, and make room for it before they restore another."""

    def __init__(
        self,
        slots: int,
        host_tokens: int,
        least_similarity: float = 0.1,
        checkpoints: Checkpoints | None = None,
        saves_idle_slots: bool = True,
    ) -> None:
        super().__init__(slots, host_tokens, least_similarity, checkpoints)
        self.saves_idle_slots = saves_idle_slots and bool(host_tokens)
        self._oldest_first = list(range(slots))

    def hold(self, match: Match, total_tokens: int) -> bool:
        is_new = match not in self._running
        is_held = super().hold(match, total_tokens)
        if is_new and is_held and self.saves_idle_slots:
            busy = set(self._running.values())
            for slot, held in enumerate(self._held):
                if slot not in busy:
                    self._saved = self._with(held)
        return is_held

    def _pinned(self, prompt: Tokens, slot: int) -> tuple[int, bool]:
        held = self._held[slot].tokens
        shared = common_prefix(held, prompt)
        is_like = shared / len(prompt) > self.least_similarity and shared >= len(held) / 2
        return slot, bool(self.host_tokens and self.least_similarity and held) and not is_like

    def _with(self, held: Sequence) -> list[Sequence]:
        if any(saved.tokens is held.tokens for saved in self._saved):
            return self._saved
        if self.checkpoints:
            held = self.checkpoints.as_saved(held)
        if self._size_tokens(held) > self.host_tokens:
            return self._saved
        saved = super()._with(held)
        return saved if saved is self._saved else self._trimmed(saved)
