"""What the generated workloads share."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from prefixbench.core.console import say
from prefixbench.core.conversations import Conversation
from prefixbench.core.estimate import estimate_tokens
from prefixbench.core.writer import NOUNS, Writer
from prefixbench.workloads.base import BaseWorkload, Note

Count = Annotated[int, Field(ge=1, le=100_000)]
Tokens = Annotated[int, Field(ge=1, le=2_000_000)]


class Generated(BaseWorkload):
    private = False
    is_fresh_each_repeat = True
    conversations: Count = 3
    system_tokens: Tokens | None = None
    """Lengthen the shared system prompt to about this size, with project notes."""
    reasoning_tokens: Annotated[int, Field(ge=0, le=2_000_000)] = 0
    """Give each reply about this much reasoning, which the agent sends back. 0 gives none."""

    def build(self, note: Note = say) -> list[Conversation]:
        # Each conversation opens with its own project name, so that two share no user text by accident.
        names = Writer(f"{self.seed} projects").sample(NOUNS, len(NOUNS))
        system = self.system_prompt()
        if self.system_tokens and (missing := self.system_tokens - estimate_tokens(system)) > 0:
            system += "\n\nProject notes:\n" + Writer(f"{self.seed} notes").prose(missing)
        conversations = []
        for number in range(self.conversations):
            lap, index = divmod(number, len(names))
            project = f"{names[index]}{lap or ''}"
            conversations += self.scripts(f"c{number}", project, system, Writer(f"{self.seed} {number}"))
        return list(map(self._with_reasoning, conversations)) if self.reasoning_tokens else conversations

    def _with_reasoning(self, conversation: Conversation) -> Conversation:
        writer = Writer(f"{self.seed} {conversation.id} reasoning")  # its own, so that all other text stays the same
        turns = []
        for turn in conversation.turns:
            if turn.reply:
                turn = replace(turn, reply={**turn.reply, "reasoning_content": writer.prose(self.reasoning_tokens)})
            turns.append(turn)
        return replace(conversation, turns=tuple(turns))

    def system_prompt(self) -> str:
        raise NotImplementedError

    def scripts(self, name: str, project: str, system: str, writer: Writer) -> list[Conversation]:
        raise NotImplementedError
