"""The requests that the agents send, as tokens. They are found once, and then played on many caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from prefixbench.core.conversations import Conversation
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Reply, Request, Route, ScriptedReply
from prefixbench.models.prompter import Prompter
from prefixbench.models.reply_tokens import ReplyTokeniser
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.loop import play_conversations
from prefixbench.runner.rehearsal import hurried
from prefixbench.simulator.scheduler import UNKNOWN_TOKEN


@dataclass(frozen=True, slots=True)
class Step:
    """One request. Its prompt is the start of the previous one and more, so that memory grows only with new text."""

    kept_tokens: int
    added: Tokens
    output: Tokens
    turn: int
    pause_s: float  # before it

    @property
    def prompt_tokens(self) -> int:
        return self.kept_tokens + len(self.added)


@dataclass(frozen=True, slots=True)
class Sent:
    request: Request
    prompt: Tokens
    script: ScriptedReply | None
    turn: int


class _Listener:
    """A backend that notes what it is sent, and counts it as a server would: `repair` sizes its notes by that."""

    may_truncate = False
    block_tokens = None

    def __init__(self, context: int, prompter: Prompter) -> None:
        self.context, self.turn, self._prompter = context, 0, prompter
        self.sent: list[Sent] = []

    def count_turn(self) -> None:
        self.turn += 1

    async def send(self, request: Request, route: Route) -> Reply:
        (prompt,) = self._prompter.tokens([request])
        self.sent.append(Sent(request, prompt, route.script, self.turn))
        return Reply(finish_reason="length", prompt_tokens=len(prompt))


class Agents:
    """Some conversations under one strategy. Only the first `originals` are not copies of an earlier one."""

    def __init__(
        self, arm: Arm, conversations: Sequence[Conversation], originals: int, prompter: Prompter, context: int
    ) -> None:
        self.arm, self.conversations, self.originals = arm, conversations, originals
        self._prompter, self._context = prompter, context
        self._replies = ReplyTokeniser(self._tokens)
        self._steps: dict[int, list[Step]] = {}

    def under(self, arm: Arm) -> "Agents":
        return Agents(arm, self.conversations, self.originals, self._prompter, self._context)

    def steps(self, number: int) -> list[Step]:
        if number not in self._steps:
            self._steps[number] = run_loop(self._tokenised(self.conversations[number]), VirtualLoop)
        return self._steps[number]

    @cached_property
    def original_requests(self) -> list[Sent]:
        originals = self.conversations[: self.originals]
        return [sent for each in originals for sent in run_loop(self._listen(each), VirtualLoop)]

    @cached_property
    def mean_peak_tokens(self) -> float:
        """Gives the mean, over conversations, of the longest request with its reply."""
        peaks = [max(map(_length_tokens, self.steps(number))) for number in range(self.originals)]
        return sum(peaks) / len(peaks)

    @cached_property
    def mean_sent_tokens(self) -> float:
        return sum(sum(map(_length_tokens, self.steps(number))) for number in range(self.originals)) / self.originals

    async def _tokens(self, request: Request) -> Tokens:
        return self._prompter.tokens([request])[0]

    async def _listen(self, conversation: Conversation) -> list[Sent]:
        arm = hurried(self.arm, self._context)
        arm = replace(arm, load=arm.load.model_copy(update={"concurrency": 2, "one_at_a_time": False, "pause_s": 0}))
        listener, arm_pass = _Listener(self._context, self._prompter), Pass(arm, 0, lambda line: None)
        arm_pass.backend, arm_pass.on_turn = listener, listener.count_turn
        await play_conversations(arm_pass, [conversation])
        return listener.sent

    async def _tokenised(self, conversation: Conversation) -> list[Step]:
        steps: list[Step] = []
        previous = ""
        for sent in await self._listen(conversation):
            prompt = sent.prompt
            output = await self._replies.tokens(sent.script, sent.request.options) if sent.script else None
            if not output:
                output = UNKNOWN_TOKEN * (sent.request.max_tokens - 1)
            begins_turn = bool(steps) and steps[-1].turn != sent.turn
            pause_s = conversation.turns[sent.turn].pause_s if begins_turn else 0.0
            kept_tokens = common_prefix(previous, prompt)
            steps.append(Step(kept_tokens, prompt[kept_tokens:], output, sent.turn, pause_s))
            previous = prompt
        return steps


def _length_tokens(step: Step) -> int:
    return step.prompt_tokens + len(step.output)
