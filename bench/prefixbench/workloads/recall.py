"""A long text-only conversation with planted facts, a standing rule and a next action."""

from typing import Annotated, Literal

from pydantic import Field

from prefixbench.core.conversations import Conversation, Fact, Turn
from prefixbench.core.messages import assistant, system_message, user
from prefixbench.core.writer import Writer, take
from prefixbench.workloads.generated import Generated, Tokens

OPENING_FACTS = ("staging bucket", "rollback snapshot", "maintenance window code")
BURIED_FACTS = ("read replica", "checksum ticket")
PLANTED_SHARE = 0.65  # facts lie in this first part, as in the published evaluation


class Recall(Generated):
    kind: Literal["recall"] = "recall"
    turns: Annotated[int, Field(ge=2, le=100_000)] = 16
    turn_tokens: Tokens = 350
    """Size of a user message with its reply."""

    def system_prompt(self) -> str:
        return "You help an operator through a long database migration. Keep track of what you are told, and be brief."

    def scripts(self, name: str, project: str, system: str, writer: Writer) -> list[Conversation]:
        def value() -> str:
            return f"{writer.noun()}-{writer.randint(1000, 9999)}"

        last = max(1, int(self.turns * PLANTED_SHARE) - 1)
        opening: list[list[str]] = [[] for _ in range(self.turns)]
        buried: list[list[str]] = [[] for _ in range(self.turns)]
        owner, old, new, target, contact = (value() for _ in range(5))
        opening[0].append(f"{project} migration. A standing rule: sign every report as {owner}.")
        facts = [Fact(owner, "How must every report be signed?", "rule")]
        for label in (*OPENING_FACTS, *BURIED_FACTS):
            is_buried = label in BURIED_FACTS
            facts.append(Fact(value(), f"What is the {label}?", "mid-message" if is_buried else "fact"))
            (buried if is_buried else opening)[writer.randint(0, last)].append(f"The {label} is {facts[-1].answer}.")
        first = writer.randrange(last)
        opening[first].append(f"The batch profile is {old}.")
        opening[writer.randint(first + 1, last)].append(f"A change: the batch profile is now {new}.")
        opening[last].append(f"When the logs are through, the next action is to cut over to {target}.")
        opening[-2].append(f"The on-call contact is {contact}.")
        facts += [
            Fact(new, "What is the batch profile now?", "changed", outdated=old),
            Fact(target, "The next action is to cut over to what?", "next action"),
            Fact(contact, "Who is the on-call contact?", "control"),
        ]
        turns = []
        for said, hidden in zip(opening, buried, strict=True):
            lines = take(writer.log(), round(self.turn_tokens * 0.85))
            lines[len(lines) // 2 : len(lines) // 2] = hidden
            text = "\n".join([*said, f"Here is the {writer.noun()} log:", *lines])
            reply = assistant(writer.prose(round(self.turn_tokens * 0.1)))
            turns.append(Turn((user(text),), reply, round(writer.uniform(2, 20), 3)))
        return [Conversation(name, (system_message(system),), (), tuple(turns), tuple(facts))]
