"""What every workload offers."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

from prefixbench.config.base import Settings
from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation
from prefixbench.core.requests import Request

Note = Callable[[str], None]
CountTokens = Callable[[Request], Awaitable[int | None]]

SEEDS_APART = 1_000_003  # so that the repeats of one seed are not those of the next


class BaseWorkload(Settings):
    private: ClassVar[bool] = True  # its text is the user's own
    is_fresh_each_repeat: ClassVar[bool] = False
    seed: int = 1

    def seed_of(self, repeat: int) -> int:
        return self.seed + repeat * SEEDS_APART

    def build_repeats(self, repeats: int, note: Note = say) -> list[list[Conversation]]:
        """Gives the conversations of each repeat: new ones, where they can be made."""
        if not self.is_fresh_each_repeat:
            return [self.build(note)] * repeats
        return [self.model_copy(update={"seed": self.seed_of(repeat)}).build(note) for repeat in range(repeats)]

    def build(self, note: Note = say) -> list[Conversation]:
        raise NotImplementedError

    async def fitted(
        self, conversations: list[Conversation], context: int, count: CountTokens, note: Note = say
    ) -> list[Conversation]:
        """The conversations as they are replayed in this context."""
        return conversations
