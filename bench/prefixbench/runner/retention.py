"""What a strategy has forgotten by the end of a conversation."""

import re
from dataclasses import dataclass, replace

from prefixbench.core.conversations import Conversation, Fact
from prefixbench.core.messages import Message, functions_of, reasoning_of, text_of, transcript, user
from prefixbench.core.requests import Request
from prefixbench.results.lines import FactScore, TextScore
from prefixbench.runner.session import Session

ANSWER_TOKENS = 32
RUN_WORDS = 5  # a word is kept if it still stands in a run of this many, as it did
_WORD = re.compile(r"\w+")


def prompt_text(request: Request) -> str:
    return "\n".join(map(transcript, request.messages))


def _passages(message: Message) -> list[list[str]]:
    """Gives the words of a message's text, and those of each of its calls."""
    texts = [text_of(message), *(function["arguments"] for function in functions_of(message))]
    return [_WORD.findall(text) for text in texts]


def _runs(words: list[str], length: int) -> list[int]:
    return [hash(tuple(words[start : start + length])) for start in range(len(words) - length + 1)]


def _words_kept(conversation: Conversation, last_request: Request) -> tuple[int, int]:
    """Counts the words of the whole history, and those of them that the last prompt still holds."""
    *earlier, last = conversation.turns
    history = [message for turn in earlier for message in (*turn.inputs, turn.reply) if message]
    history += last.inputs
    unchanged = {id(message) for message in last_request.messages}
    originals = {id(message) for message in history}
    other_words = []
    for message in last_request.messages:
        if id(message) not in originals:
            other_words += [word for words in _passages(message) for word in words]
    runs_by_length: dict[int, set[int]] = {}

    def count_kept(words: list[str]) -> int:
        length = min(RUN_WORDS, len(words))
        if length not in runs_by_length:
            runs_by_length[length] = set(_runs(other_words, length))
        starts = [start for start, run in enumerate(_runs(words, length)) if run in runs_by_length[length]]
        return len({start + offset for start in starts for offset in range(length)})

    total, kept = 0, 0
    for message in history:
        for words in filter(None, _passages(message)):
            total += len(words)
            kept += len(words) if id(message) in unchanged else count_kept(words)
    return total, kept


@dataclass(frozen=True)
class FinishedConversation:
    """A finished conversation, kept until the arm's timing is over."""

    session: Session
    conversation: Conversation
    last_request: Request

    async def score(self) -> None:
        session, arm_pass = self.session, self.session.arm_pass
        if len(self.conversation.turns) < 2:
            return
        words, kept_words = _words_kept(self.conversation, self.last_request)
        arm_pass.write(
            TextScore(**arm_pass.place, conversation=session.conversation, words=words, kept_words=kept_words)
        )
        text, archive = prompt_text(self.last_request), session.host.archive.values()
        for fact in self.conversation.facts:
            found = fact.answer in text
            # A stand-in summary holds no facts, where a real one might have held any.
            judged = found or not session.has_stand_in
            ask = arm_pass.has_model and arm_pass.arm.ask_facts and fact.question and not session.has_stand_in
            arm_pass.write(
                FactScore(
                    **arm_pass.place,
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
        reply = await self.session.ask(question, "probe")
        said = "".join(text_of(reply.message).casefold().split())
        has_thought = bool(reasoning_of(reply.message)) or (reply.output_tokens or 0) > ANSWER_TOKENS
        ended_in_thought = has_thought and not said and reply.finish_reason == "length"
        if reply.error or ended_in_thought:
            return None
        return fact.answer in said and not (fact.outdated and fact.outdated in said)
