"""Chooses the replica for each request, where no router does."""

import itertools


class Dispatcher:
    """Gives replicas out in rotation: to each new conversation if sticky, else to each request."""

    def __init__(self, replicas: int, sticky: bool) -> None:
        self._rotation, self._sticky = itertools.cycle(range(replicas)), sticky
        self._homes: dict[str, int] = {}

    def choose(self, conversation: str) -> int:
        if not self._sticky:
            return next(self._rotation)
        if conversation not in self._homes:
            self._homes[conversation] = next(self._rotation)
        return self._homes[conversation]
