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


def hit_tokens(shared_tokens: int, prompt_tokens: int, block_tokens: int = 1) -> int:
    """Every engine computes the prompt's last token anew, and reuses only whole blocks."""
    return min(shared_tokens, prompt_tokens - 1) // block_tokens * block_tokens


@dataclass(slots=True, eq=False)
class Node:
    edge: Tokens
    parent: "Node | None"
    used_by: int  # the last request that passed through
    children: dict[str, "Node"] = field(default_factory=dict)
    holders: int = 0  # the running requests that keep it from eviction
    has_window: bool = False  # window layers still keep the edge's tokens
    has_state: bool = False  # recurrent layers saved their state at the edge's end

    def path(self) -> list["Node"]:
        """Lists the nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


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

    def path(self, tokens: Tokens, request: int) -> list[Node]:
        """Like `touch`, but gives the nodes that hold exactly the longest known prefix."""
        return self._walk(tokens, request)[0].path()

    def nodes(self) -> list[Node]:
        """Lists all nodes but the root, each after its parent."""
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _walk(self, tokens: Tokens, request: int) -> tuple[Node, int, int]:
        node, length, source = self._root, 0, -1
        while child := node.children.get(tokens[length : length + 1]):
            shared = common_prefix(child.edge, tokens, length)
            if shared < len(child.edge):
                upper = node.children[tokens[length]] = Node(child.edge[:shared], node, child.used_by)
                upper.holders, upper.has_window = child.holders, child.has_window
                child.edge, child.parent = child.edge[shared:], upper
                upper.children[child.edge[0]] = child
                child = upper
            node, length, source = child, length + shared, child.used_by
            node.used_by = request
        return node, length, source

    def shrink(self, size_tokens: int, in_use_by: int) -> None:
        """Drops whole leaves that nobody holds, the least recently used first."""
        if self.size_tokens <= size_tokens:
            return
        leaves = [(node.used_by, id(node), node) for node in self.nodes() if not node.children]
        heapq.heapify(leaves)
        while leaves and self.size_tokens > size_tokens:
            used_by, _, leaf = heapq.heappop(leaves)
            if used_by != in_use_by and not leaf.holders and (parent := leaf.parent):
                del parent.children[leaf.edge[0]]
                self.size_tokens -= len(leaf.edge)
                if not parent.children:
                    heapq.heappush(leaves, (parent.used_by, id(parent), parent))
