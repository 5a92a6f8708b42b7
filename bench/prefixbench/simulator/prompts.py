"""Remembers the tokens of requests. The arms of a sweep, and the ledger of each, ask for the same ones again."""

from collections.abc import Sequence

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Request
from prefixbench.engines.setup import Setup
from prefixbench.models.dialects import Dialect
from prefixbench.models.prompter import Prompter
from prefixbench.models.reply_tokens import ReplyTokeniser

MOST_REMEMBERED_TOKENS = 32_000_000  # each takes 2 or 4 bytes


class Prompts:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.replies = prompter, ReplyTokeniser(self._unremembered)
        self._known: dict[int, Tokens] = {}
        self._known_tokens = 0

    def of(self, request: Request) -> Tokens:
        try:
            key = hash(msgspec.json.encode([request.messages, request.tools, request.options]))
        except (UnicodeError, TypeError):  # a strategy may put anything into a message
            return self.prompter.tokens([request])[0]
        tokens = self._known.get(key)
        if tokens is None:
            tokens = self.prompter.tokens([request])[0]
            # Each arm asks in the same order, so dropping old ones for new ones would lose them all.
            if self._known_tokens < MOST_REMEMBERED_TOKENS:
                self._known[key] = tokens
                self._known_tokens += len(tokens)
        return tokens

    async def of_all(self, requests: Sequence[Request]) -> list[Tokens]:
        return list(map(self.of, requests))

    async def _unremembered(self, request: Request) -> Tokens:
        return self.prompter.tokens([request])[0]


class SharedPrompts:
    """Gives the same `Prompts` to servers that differ only in their cache, one after another."""

    def __init__(self) -> None:
        self._latest: tuple[tuple[str, str, Dialect], Prompts] | None = None

    def of(self, setup: Setup) -> Prompts:
        key = setup.model.name, setup.template, setup.facts.dialect
        if self._latest is None or self._latest[0] != key:
            if setup.prompter is None:
                name = setup.model.name
                raise UserError(f"{name} has no chat template or no known tokenizer: name the original model.")
            self._latest = key, Prompts(setup.prompter)
        setup.prompter = self._latest[1].prompter  # a tokenizer takes long to load
        return self._latest[1]
