"""SGLang's cache: a radix tree that loses its least recently used leaves."""

from dataclasses import dataclass

from prefixbench.caches.base import CacheModel, Match, round_down
from prefixbench.caches.radix_states import Saved, States, Windows
from prefixbench.core.prefix import Node, PrefixTree, Tokens


@dataclass
class _Running:
    computed_tokens: int
    held_tokens: int  # of the tree
    last_held: Node | None = None
    own_tokens: int = 0  # the room that it has been given outside the tree


class Radix(CacheModel):
    def __init__(self, page_tokens: int, capacity_tokens: int, states: Windows | States | None = None) -> None:
        self.page_tokens, self.capacity_tokens, self.states = page_tokens, capacity_tokens, states
        self._tree = PrefixTree()
        self._clock = 0
        self._running: dict[Match, _Running] = {}
        self._held_tokens = self._own_tokens = 0
        self._saved_at_most = 0  # window tokens or states; evicting a leaf does not lower it

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        prompt = prompt if reuse else self._salted(prompt)
        self._clock += 1
        common = round_down(self._tree.touch(prompt[:-1], self._clock)[0], self.page_tokens)
        if not self.states:
            return Match(prompt, common, common)
        hit = self.states.hit_tokens(self._tree.path(prompt[:common], self._clock))
        return Match(prompt, hit, common, state_tokens=hit or None)

    def hold(self, match: Match, total_tokens: int) -> bool:
        running, path = self._running.get(match), None
        if running is None:
            running = _Running(computed_tokens=match.cached_tokens, held_tokens=match.cached_tokens)
            # On a plain model all that matched is held. Otherwise what lies past the hit may be evicted.
            matched = match.prompt[: match.cached_tokens] if self.states else match.prompt[:-1]
            path = self._tree.path(matched, self._clock)
        more = max(0, total_tokens - running.held_tokens - running.own_tokens)
        newly_held = sum(len(node.edge) for node in path or () if not node.holders)
        too_much = self._held_tokens + self._own_tokens + newly_held + more > self.capacity_tokens
        if too_much and any(other is not match for other in self._running):
            return False
        self._running[match] = running
        if path is not None:
            self._move_hold(running, path)
        running.own_tokens += more
        self._own_tokens += more
        self._tree.shrink(self.capacity_tokens - self._own_tokens, in_use_by=-1)
        return True

    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        running, end = self._running[match], len(tokens)
        self._clock += 1
        saved = (
            self.states.saved(match, running.computed_tokens, end, self.page_tokens, finished) if self.states else []
        )
        running.computed_tokens = end
        if isinstance(self.states, States):  # tokens past the last state are of no use, and are not kept
            end = max([running.held_tokens, *(each.end for each in saved)])
        tokens = tokens[: round_down(end, self.page_tokens)]
        self._tree.add(tokens, self._clock)
        for each in saved:
            self._save(tokens, each, match)
        moved = min(running.own_tokens, len(tokens) - running.held_tokens)
        running.held_tokens = len(tokens)
        running.own_tokens -= moved
        self._own_tokens -= moved
        self._move_hold(running, self._tree.path(tokens, self._clock))

    def release(self, match: Match) -> None:
        running = self._running.pop(match)
        self._own_tokens -= running.own_tokens
        self._move_hold(running, [])
        self._trim_saved()

    def room_tokens(self, requests: int) -> float:
        return (self.capacity_tokens - self._held_tokens - self._own_tokens) // requests

    def _move_hold(self, running: _Running, path: list[Node]) -> None:
        for node in running.last_held.path() if running.last_held else []:
            node.holders -= 1
            if not node.holders:
                self._held_tokens -= len(node.edge)
        for node in path:
            if not node.holders:
                self._held_tokens += len(node.edge)
            node.holders += 1
        running.last_held = path[-1] if path else None

    def _save(self, tokens: Tokens, saved: Saved, match: Match) -> None:
        before = self._tree.path(tokens[: saved.start], self._clock)
        if isinstance(self.states, Windows):
            for node in self._tree.path(tokens[: saved.end], self._clock)[len(before) :]:
                self._saved_at_most += 0 if node.has_window else len(node.edge)
                node.has_window = True
        elif self.states and before:
            before[-1].has_state = True
            self._saved_at_most += 1
            if not self.states.saves_chunks:
                self._thin_out(before[:-1], match)

    def _thin_out(self, earlier: list[Node], match: Match) -> None:
        """SGLang aims for one state on a path. It spares forks, and the states that running requests started from."""
        length = 0
        for node in earlier:
            length += len(node.edge)
            if len(node.children) == 1 and node.holders <= 1 and length != match.cached_tokens:
                node.has_state = False

    def _trim_saved(self) -> None:
        """Windows and states have a pool of their own, which can lose an inner node's while its tokens stay."""
        if isinstance(self.states, Windows):
            limit: int | None = int(self.capacity_tokens * self.states.pool_ratio)
        else:
            limit = self.states.most_states if self.states else None
        if limit is None or self._saved_at_most <= limit:
            return
        sizes = {node: len(node.edge) if node.has_window else int(node.has_state) for node in self._tree.nodes()}
        self._saved_at_most = sum(sizes.values())
        for node in sorted(sizes, key=lambda node: node.used_by):
            if self._saved_at_most > limit and not node.holders:
                self._saved_at_most -= sizes[node]
                node.has_window = node.has_state = False
