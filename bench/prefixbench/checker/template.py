"""Checks one chat template, with no server: what it rewrites in each case, what that costs, and what cures it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from prefixbench.caches.base import round_down
from prefixbench.checker.cures import NO_CURE, SWITCHES, cure_words, find_cure, with_option
from prefixbench.checker.result import Case, LateSystem, Name, Order, Outcome, TemplateCheck, outcome_of
from prefixbench.checker.template_cases import Form, conversations, judged_steps
from prefixbench.core.errors import UserError
from prefixbench.core.messages import text_of
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Call, Reply, Request, ScriptedReply
from prefixbench.misses.rendering import Renderer
from prefixbench.models.prompter import Prompter
from prefixbench.models.reply_tokens import ReplyTokeniser
from prefixbench.servers.probes import LATE_SYSTEM_TEXT

if TYPE_CHECKING:
    from prefixbench.engines.modelling import Modelled

NOON = datetime(2026, 3, 3, 12)
STEP = timedelta(hours=1, minutes=1, seconds=1)  # between requests, so that a clock in the prompt shows
QUOTED_CHARS = 40
OTHER_MODE_CASES = {Name.GROWING_CONVERSATION: "A plain turn", Name.TURN_AFTER_REASONING: "A turn after reasoning"}
FIXED_DATE = {"date_string": "1 Jan 2026"}
LATE_SYSTEM_FIX = "Send such a note as part of the newest user message."


@dataclass(frozen=True)
class _Step:
    place: int  # of its request in the case
    expected_tokens: int
    got_tokens: int
    rewritten_tokens: int


class TemplateChecker:
    def __init__(
        self, prompter: Prompter, opening_tokens: int, empty_cache: Callable[[], "Modelled"] | None = None
    ) -> None:
        """`empty_cache` models a cache that cannot reuse every prefix. Without it, any shared prefix counts."""
        self._prompter, self._opening_tokens, self._empty_cache = prompter, opening_tokens, empty_cache
        self._replies = ReplyTokeniser(self._tokens_if_accepted)
        self._known: dict[int, Tokens] = {}  # by the identity of a request, as cases share their requests

    def accepted_form(self) -> Form | None:
        for form in Form:
            if not self._refusal(conversations(self._opening_tokens, form)[Name.OWN_REPLY][0]):
                return form
        return None

    async def fill(self, result: TemplateCheck) -> None:
        form = self.accepted_form()
        cases = conversations(self._opening_tokens, form or Form.USUAL)
        if form is None:
            result.error = self._refusal(cases[Name.OWN_REPLY][0])
            return
        if form is Form.NO_SYSTEM:
            result.notes.append("The template takes no system message, so it was tried without one.")
        result.order = self._order(cases[Name.TOOL_LOOP][0])
        result.late_system = self._late_system(cases[Name.LATE_SYSTEM_MESSAGE][-1])
        self._check_date(cases[Name.OWN_REPLY][0], result)
        if result.order is Order.NO_TOOLS:
            result.notes.append("The template leaves the tools out of the prompt, or refuses them.")
        with_result = cases[Name.TOOL_LOOP][1]
        text = self._text(with_result)
        drops_results = bool(text) and text_of(with_result.messages[-1])[:40] not in text
        for name, requests in cases.items():
            if drops_results and any(message["role"] == "tool" for message in requests[-1].messages):
                result.cases.append(Case(name, Outcome.REFUSED, what="The template leaves the tools' results out."))
                continue
            try:
                case = await self._case(name, requests)
            except UserError as error:
                case = Case(name, Outcome.REFUSED, what=_reason(error))
            result.cases.append(_as_late_system(case, result.late_system) if name is Name.LATE_SYSTEM_MESSAGE else case)

    async def other_mode_note(self, usual: TemplateCheck) -> str | None:
        """Says which cases change when reasoning is switched the other way than the template's default."""
        cases = conversations(self._opening_tokens, self.accepted_form() or Form.USUAL)
        chat = cases[Name.OWN_REPLY][0]
        settings = [{name: value} for switch in SWITCHES for name in switch for value in (True, False)]
        option = next((each for each in settings if self._text(with_option(chat, each)) != self._text(chat)), None)
        if option is None:
            return None
        sentences = []
        for before in usual.cases:
            if before.name in OTHER_MODE_CASES and before.ok is not None:
                requests = [with_option(request, option) for request in cases[before.name]]
                self._known.clear()
                with suppress(UserError):
                    case = await self._case(before.name, requests)
                    if case.what != before.what:
                        loss = f"loses {(case.expected_tokens or 0) - (case.got_tokens or 0):,} tokens"
                        sentences.append(f"{OTHER_MODE_CASES[case.name]} {loss}. {case.what}".strip())
        return f"With {json.dumps(option)}: {' '.join(sentences)}" if sentences else None

    def _text(self, request: Request, now: datetime = NOON) -> str:
        """Gives nothing where the template refuses the request."""
        try:
            return self._prompter.render(request, now)
        except UserError:
            return ""

    def _refusal(self, request: Request) -> str | None:
        try:
            text = self._prompter.render(request, NOON)
        except UserError as error:
            return _reason(error)
        return None if text_of(request.messages[-1])[-40:] in text else "The template leaves the user's message out."

    async def _tokens_if_accepted(self, request: Request) -> Tokens | None:
        try:
            return self._prompter.tokens([request], [NOON])[0]
        except UserError:
            return None

    def _order(self, opening: Request) -> Order:
        text = self._text(opening)
        tools_at = text.find(opening.tools[0]["function"]["name"])
        if tools_at < 0:
            return Order.NO_TOOLS
        return Order.TOOLS_FIRST if tools_at < text.find(text_of(opening.messages[0])[:40]) else Order.SYSTEM_FIRST

    def _late_system(self, request: Request) -> LateSystem:
        text = self._text(request)
        if not text:
            return LateSystem.REFUSED
        if LATE_SYSTEM_TEXT not in text:
            return LateSystem.DROPPED
        task_at = text.find(text_of(request.messages[-4])[-40:])
        return LateSystem.MOVED if text.find(LATE_SYSTEM_TEXT) < task_at else LateSystem.IN_PLACE

    def _check_date(self, request: Request, result: TemplateCheck) -> None:
        def changes(request: Request) -> bool:
            return self._text(request) != self._text(request, NOON + timedelta(days=400))

        result.writes_date = "strftime_now" in self._prompter.template and changes(request)
        if result.writes_date:
            is_cured = not changes(with_option(request, FIXED_DATE))
            fix = cure_words(FIXED_DATE) if is_cured else "Serve a copy without strftime_now to stop that."
            result.notes.append(f"The template writes the date, so every conversation misses once a day. {fix}")

    async def _case(self, name: Name, requests: list[Request]) -> Case:
        for place, request in enumerate(requests):
            if id(request) not in self._known:
                self._known[id(request)] = self._prompter.tokens([request], [NOON + place * STEP])[0]
        steps = await self._steps(name, requests)
        judged = [steps[place - 1] for place in judged_steps(name, requests)]
        worst = max(judged, key=lambda step: (step.expected_tokens - step.got_tokens, step.rewritten_tokens))
        outcome = outcome_of(worst.expected_tokens, worst.got_tokens)
        case = Case(name, outcome, worst.expected_tokens, worst.got_tokens, rewritten_tokens=worst.rewritten_tokens)
        if not worst.rewritten_tokens:
            return case
        return await self._explained(case, requests, worst.place)

    async def _steps(self, name: Name, requests: list[Request]) -> list[_Step]:
        """Compares each prompt with the one before, and passes it through the cache model if there is one."""
        modelled = self._empty_cache() if self._empty_cache else None
        steps, earlier = [], ""
        for place, request in enumerate(requests):
            prompt, reply = self._known[id(request)], ""
            if (modelled or name is Name.OWN_REPLY) and place + 1 < len(requests):
                message = requests[place + 1].messages[len(request.messages)]
                reply = await self._replies.tokens(ScriptedReply(message), request.options) or ""
            shared_tokens = common_prefix(earlier, prompt)
            expected_tokens, got_tokens = len(earlier), shared_tokens
            if modelled:
                cached_tokens = modelled.cache.serve(prompt, reply).cached_tokens
                if shared_tokens < len(earlier):  # what else the cache loses is not the template's doing
                    expected_tokens = round_down(len(earlier), modelled.block_tokens)
                    got_tokens = min(cached_tokens, expected_tokens)
            if place:
                steps.append(_Step(place, expected_tokens, got_tokens, len(earlier) - shared_tokens))
            earlier = prompt + reply if name is Name.OWN_REPLY else prompt
        return steps

    async def _explained(self, case: Case, requests: list[Request], place: int) -> Case:
        pair = requests[place - 1 : place + 1]
        before, after = self._text(pair[0], NOON + (place - 1) * STEP), self._text(pair[1], NOON + place * STEP)
        if after.startswith(before):
            if not self._prompter.exact:  # only the model's own tokenizer can tell how text joins up
                return replace(case, got_tokens=case.expected_tokens, rewritten_tokens=0)
            return replace(case, what="The end of the prompt, or the reply, comes back as other tokens.")
        if not self._text(pair[0], NOON + place * STEP).startswith(before):
            fix = "Serve a copy without strftime_now."
            return replace(case, what="The template writes the time into the prompt.", fix=fix)
        option = await find_cure(pair, self._tokens_if_accepted, self._prompter.template)
        if option in SWITCHES and case.outcome is not Outcome.LOST:  # a few tokens are not worth other answers
            option = None
        fix = NO_CURE if case.outcome is Outcome.LOST else ""
        if option:
            fix = cure_words(option)
        start = max(0, common_prefix(before, after) - QUOTED_CHARS // 4)
        old, new = (text[start : start + QUOTED_CHARS] for text in (before, after))
        return replace(case, what=self._rewrite(pair, before, after), fix=fix, option=option, before=old, after=new)

    def _rewrite(self, pair: list[Request], before: str, after: str) -> str:
        lost = before[common_prefix(before, after) :]
        if text_of(pair[0].messages[-1])[-20:] not in lost and len(lost) < 80:
            return f"The template does not repeat the prompt's last {len(lost)} characters, {lost!r}."
        previous, call = (Call("", request, Reply()) for request in pair)
        difference = Renderer(self._prompter, None, obeys_salt=False).template_difference(previous, call, 0)
        what = difference.where.removeprefix("the template ").partition(" (")[0]
        if "reasoning" in what and not any(message.get("reasoning") for message in pair[0].messages):
            what = "removes the empty reasoning blocks of earlier replies"
        return f"The template {what}."


def _reason(error: UserError) -> str:
    return str(error).removesuffix(": use another template.")[:200] + "."


def _as_late_system(case: Case, late_system: LateSystem | None) -> Case:
    if late_system is LateSystem.MOVED:
        return replace(case, what="The template moves it to the top.", fix=LATE_SYSTEM_FIX)
    if late_system is LateSystem.DROPPED:
        return replace(case, what="The template drops it silently, so the model never reads it.", fix=LATE_SYSTEM_FIX)
    return replace(case, fix=LATE_SYSTEM_FIX) if late_system is LateSystem.REFUSED else case
