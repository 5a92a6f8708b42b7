"""What a strategy has forgotten by the end of a conversation."""

from dataclasses import dataclass, replace

from prefixbench.chat import Conversation, Fact, Request, text_of, transcript, user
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

    async def score(self, may_ask: bool = True) -> None:
        session, trial = self.session, self.session.trial
        text, archive = prompt_text(self.last_request), session.host.archive.values()
        for fact in self.conversation.facts:
            found = fact.answer in text
            # A stand-in summary holds no facts, where a real one might have held any.
            judged = found or not session.has_stand_in
            ask = may_ask and trial.arm.ask_facts and fact.question and not session.has_stand_in
            trial.write(
                FactScore(
                    **trial.place,
                    conversation=session.conversation,
                    kind=fact.kind,
                    in_prompt=found if judged else None,
                    in_archive=not found and any(fact.answer in original for original in archive),
                    answered=await self._answered(fact) if ask else None,
                )
            )

    async def _answered(self, fact: Fact) -> bool | None:
        last_reply = self.conversation.turns[-1].reply or {"role": "assistant", "content": ""}
        messages = [*self.last_request.messages, last_reply, user(f"{fact.question} Reply with the value alone.")]
        question = replace(self.last_request, messages=messages, max_tokens=ANSWER_TOKENS, fixed_length=False)
        reply = await self.session.exchange(question, "probe")
        said = "".join(text_of(reply.message).casefold().split())
        return None if reply.error else fact.answer in said and not (fact.outdated and fact.outdated in said)
