"""The prefix index that `explain` and `simulate` share.

A sequence of tokens is a string with one character for each, so that slicing, comparing and hashing run in C.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

Tokens = str


def as_tokens(ids: Iterable[int]) -> Tokens:
    return "".join(map(chr, ids))


def common_prefix(one: str, other: str, start: int = 0) -> int:
    """The length that `one` shares with `other[start:]`."""
    if other.startswith(one, start):
        return len(one)
    low, high = 0, min(len(one), len(other) - start)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(one[low:middle], start + low) else (low, middle - 1)
    return low


@dataclass(slots=True, eq=False)
class Node:
    edge: Tokens
    parent: "Node | None"
    used_by: int  # the last request that passed through
    children: dict[str, "Node"] = field(default_factory=dict)


class PrefixTree:
    """A radix tree. Requests are numbered in the order of use."""

    def __init__(self) -> None:
        self.size_tokens = 0
        self._root = Node("", None, -1)

    def touch(self, tokens: Tokens, request: int) -> tuple[int, int]:
        """The longest known prefix, and the last request before this one that had all of it."""
        _, length, source = self._walk(tokens, request)
        return length, source

    def add(self, tokens: Tokens, request: int) -> tuple[int, int]:
        """Like `touch`, and the rest is stored."""
        node, length, source = self._walk(tokens, request)
        if length < len(tokens):
            node.children[tokens[length]] = Node(tokens[length:], node, request)
            self.size_tokens += len(tokens) - length
        return length, source

    def _walk(self, tokens: Tokens, request: int) -> tuple[Node, int, int]:
        node, length, source = self._root, 0, -1
        while child := node.children.get(tokens[length : length + 1]):
            shared = common_prefix(child.edge, tokens, length)
            if shared < len(child.edge):
                upper = node.children[tokens[length]] = Node(child.edge[:shared], node, child.used_by)
                child.edge, child.parent = child.edge[shared:], upper
                upper.children[child.edge[0]] = child
                child = upper
            node, length, source = child, length + shared, child.used_by
            node.used_by = request
        return node, length, source

    def shrink(self, size_tokens: int, in_use_by: int) -> None:
        """Drops whole leaves, the least recently used first."""
        if self.size_tokens <= size_tokens:
            return
        nodes = [self._root]
        for node in nodes:
            nodes += node.children.values()
        leaves = [(node.used_by, id(node), node) for node in nodes if not node.children]
        heapq.heapify(leaves)
        while leaves and self.size_tokens > size_tokens:
            used_by, _, leaf = heapq.heappop(leaves)
            if used_by != in_use_by and (parent := leaf.parent):
                del parent.children[leaf.edge[0]]
                self.size_tokens -= len(leaf.edge)
                if not parent.children:
                    heapq.heappush(leaves, (parent.used_by, id(parent), parent))
