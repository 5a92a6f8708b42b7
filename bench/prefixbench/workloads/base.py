"""What every workload offers."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

from prefixbench.chat import Conversation, Request
from prefixbench.console import say
from prefixbench.settings import Settings

Note = Callable[[str], None]
CountTokens = Callable[[Request], Awaitable[int | None]]


class Script(Settings):
    private: ClassVar[bool] = True  # its text is the user's own
    seed: int = 1

    def build(self, note: Note = say) -> list[Conversation]:
        raise NotImplementedError

    async def fitted(
        self, conversations: list[Conversation], context: int, count: CountTokens, note: Note = say
    ) -> list[Conversation]:
        """The conversations as they are replayed in this context."""
        return conversations
