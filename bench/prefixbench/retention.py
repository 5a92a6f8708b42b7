"""What a strategy has forgotten by the end of a conversation."""

from dataclasses import dataclass, replace

from prefixbench.chat import Conversation, Fact, Message, Request, text_of, transcript, user
from prefixbench.records import FactScore
from prefixbench.session import Session

ANSWER_TOKENS = 32


def prompt_text(request: Request) -> str:
    return "\n".join(map(transcript, request.messages))


@dataclass(frozen=True)
class Ending:
    """A finished conversation, kept until the arm's timing is over."""

    session: Session
    conversation: Conversation
    last_request: Request

    async def score(self) -> None:
        session, trial = self.session, self.session.trial
        text, archive = prompt_text(self.last_request), session.host.archive.values()
        for fact in self.conversation.facts:
            found = fact.answer in text
            # A stand-in summary holds no facts, where a real one might have held any.
            judged = found or not session.has_stand_in
            ask = trial.arm.ask_facts and fact.question and not session.has_stand_in
            trial.write(
                FactScore(
                    arm=trial.arm.name,
                    repeat=trial.repeat,
                    conversation=session.conversation,
                    kind=fact.kind,
                    in_prompt=found if judged else None,
                    in_archive=not found and any(fact.answer in original for original in archive),
                    answered=await self._answered(fact, self.conversation.turns[-1].reply) if ask else None,
                )
            )

    async def _answered(self, fact: Fact, last_reply: Message) -> bool | None:
        messages = [*self.last_request.messages, last_reply, user(f"{fact.question} Reply with the value alone.")]
        question = replace(self.last_request, messages=messages, max_tokens=ANSWER_TOKENS, fixed_length=False)
        reply = await self.session.exchange(question, "probe")
        said = "".join(text_of(reply.message).casefold().split())
        return None if reply.error else fact.answer in said and not (fact.outdated and fact.outdated in said)
