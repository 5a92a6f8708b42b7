"""Accounts for every token of every request, in the order of sending."""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from itertools import islice

from prefixbench.core.alignment import align, fingerprint
from prefixbench.core.causes import Cause, ServerCause
from prefixbench.core.differences import Difference
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.core.prefix import PrefixTree, Tokens
from prefixbench.core.requests import Call, Reply
from prefixbench.engines.facts import facts_of
from prefixbench.misses.client_side import Latest, Step
from prefixbench.misses.fixes import agent_of
from prefixbench.misses.openings import Openings
from prefixbench.misses.rendering import Renderer, Tokenise, local_time
from prefixbench.misses.server_side import CacheFacts, ServerSide
from prefixbench.models.prompter import Prompter
from prefixbench.results.ledger_lines import FEW_TOKENS, Entry, Excerpt

OnRefusal = Callable[[Json, Call, UserError], None]
BATCH_REQUESTS = 16
SCALING_ERROR = 0.1  # of a position that is scaled from another tokenizer's count


class Ledger:
    def __init__(self, facts: CacheFacts, prompter: Prompter | None, tokenise: Tokenise | None = None) -> None:
        """`tokenise` asks a server. With neither it nor `prompter`, counts are approximate."""
        self._facts = facts
        self.renderer = Renderer(prompter, tokenise, facts_of(facts.engine).obeys_salt)
        self._tree = PrefixTree()
        self._server = ServerSide(facts)
        self._openings = Openings(self.renderer)
        self._latest: dict[str, Latest] = {}
        self._lengths: list[int] = []

    async def lines(
        self, calls: Iterable[tuple[Json, Call]], on_refusal: OnRefusal | None = None
    ) -> AsyncIterator[Entry | Excerpt]:
        """Each call comes with its `arm`, `repeat`, `number` and `turn`.

        A request that cannot be rendered is passed to `on_refusal` and left out. Without one, it raises UserError.
        """
        await self.renderer.start()
        pending = iter(calls)
        while batch := list(islice(pending, BATCH_REQUESTS)):
            for place, call, tokens in await self._rendered(batch, on_refusal):
                entry, found = await self._entry(place, call, tokens)
                yield entry
                if found:
                    yield Excerpt(
                        arm=entry.arm, repeat=entry.repeat, number=entry.number, before=found.before, after=found.after
                    )

    async def _rendered(
        self, batch: list[tuple[Json, Call]], on_refusal: OnRefusal | None
    ) -> list[tuple[Json, Call, Tokens]]:
        calls = [call for _, call in batch]
        try:
            prompts = await self.renderer.tokens([call.request for call in calls], list(map(local_time, calls)))
        except UserError as error:
            if not on_refusal:
                raise
            if len(batch) > 1:
                return [each for one in batch for each in await self._rendered([one], on_refusal)]
            on_refusal(*batch[0], error)
            return []
        return [(place, call, tokens) for (place, call), tokens in zip(batch, prompts, strict=True)]

    async def _entry(self, place: Json, call: Call, tokens: Tokens) -> tuple[Entry, Difference | None]:
        shared, source = self._tree.add(tokens, len(self._lengths))
        self._lengths.append(len(tokens))
        entry, count_shrank = self._counted(place, call, tokens, shared, source)
        scale = entry.prompt_tokens / len(tokens)
        self._server.account(entry, call, tokens, source, round(self._tree.size_tokens * scale))
        previous = await self._previous(call)
        edits = align(previous.call.request.messages if previous else (), call.request.messages)
        is_turn = call.kind in ("turn", "recovery", "side")
        # A strategy's request with a prompt of its own stands outside its conversation.
        has_own_prompt = sum(len(edit.new) for edit in edits) == len(call.request.messages)
        found, resent = None, 0
        if previous and (is_turn or call.kind == "prewarm" or not has_own_prompt):
            step = Step(self.renderer, previous, call, tokens, edits)
            entry.cause = Cause.APPEND
            found, resent = await step.account(entry, count_shrank)
            found = self._blame_shortfall(entry, step, found, resent)
        elif is_turn:
            found, gain = await self._openings.compare(call, tokens, shared)
            already_cached = max(0, (entry.cached_tokens or 0) - entry.reusable_tokens)
            resent = min(entry.new_tokens, round(gain * scale) - already_cached)
            if found and resent > FEW_TOKENS:
                _charge(entry, found, resent)
            else:
                found = None
        if found or entry.lost_tokens:
            entry.agent = agent_of(call.request)
        if is_turn:
            latest = replace(previous, call=call, tokens=tokens) if previous else Latest(call, tokens)
            latest.sent.update(fingerprint(message) for edit in edits for message in edit.new)
            if call.request.messages and call.request.messages[-1]["role"] == "user":
                latest.asked_at_tokens = entry.prompt_tokens
            self._latest[call.conversation] = latest
        return entry, found

    def _counted(self, place: Json, call: Call, tokens: Tokens, shared: int, source: int) -> tuple[Entry, bool]:
        """Starts an entry in the server's own units, and tells whether its count fell although the prompt grew."""
        prompt = call.reply.prompt_tokens or len(tokens)
        scale, cached = prompt / len(tokens), call.reply.cached_tokens
        cached = cached and min(cached, prompt)
        reusable = round(shared * scale)
        extends = source >= 0 and shared == self._lengths[source]
        grew = extends and shared < len(tokens) and not place.get("truncated")
        count_shrank = grew and prompt <= self._server.prompt_tokens_of(source)
        if count_shrank:  # which shows a rewrite that our template does not make
            reusable = reusable if cached is None else min(reusable, cached)
        elif extends:
            reusable = min(prompt, self._server.prompt_tokens_of(source))
        elif scale != 1 and cached and abs(reusable - cached) <= SCALING_ERROR * reusable:
            reusable = cached
        entry = Entry(
            **place,
            conversation=call.conversation,
            kind=call.kind,
            prompt_tokens=prompt,
            reusable_tokens=reusable,
            cached_tokens=cached,
            new_tokens=prompt - max(reusable, cached or 0),
            cause=Cause.FIRST_REQUEST,
            ttft_s=call.reply.ttft_s,
            approximate=self.renderer.approximate or scale != 1,
        )
        if entry.truncated:
            entry.cut_tokens = max(1, len(tokens) - prompt)
        return entry, count_shrank

    async def _previous(self, call: Call) -> Latest | None:
        if call.conversation in self._latest or not call.branched_from:
            return self._latest.get(call.conversation)
        tokens = await self.renderer.tokens_if_accepted(call.branched_from, local_time(call))
        return Latest(replace(call, request=call.branched_from, reply=Reply()), tokens) if tokens else None

    def _blame_shortfall(self, entry: Entry, step: Step, found: Difference | None, resent: int) -> Difference | None:
        """Charges the difference. A shortfall with no cause in the server goes to any difference there is."""
        cached, shortfall = entry.cached_tokens or 0, entry.unexplained_tokens
        # A model that needs checkpoints explains a miss behind a change, but not one that a hidden change explains.
        if entry.server_cause is ServerCause.NO_CHECKPOINT and not found and step.unrendered():
            shortfall = entry.lost_tokens
        likely = None
        if shortfall > FEW_TOKENS:
            likely = found or step.unrendered() or step.signs_of_the_template(cached, self._facts.block_tokens or 1)
        if likely:
            reason = f"likely cause of the server's count, which is {shortfall:,} short of what we render"
            found = replace(likely, where=f"{likely.where} ({reason})")
            entry.reusable_tokens -= shortfall
            entry.new_tokens += shortfall
            resent += shortfall
            entry.lost_tokens = entry.unexplained_tokens = 0
            entry.server_cause = ServerCause.ROUNDING if entry.rounding_tokens else None
            entry.evidence = "inferred" if entry.rounding_tokens else None
            entry.server_where = entry.server_detail = None
            entry.likely = True
        if found:
            _charge(entry, found, resent)
        return found


def _charge(entry: Entry, found: Difference, resent_tokens: int) -> None:
    entry.cause, entry.where, entry.detail = found.cause, found.where, found.detail
    entry.new_tokens -= resent_tokens
    if found.cause is Cause.TEMPLATE:
        entry.resent_template_tokens = resent_tokens
    else:
        entry.resent_client_tokens = resent_tokens
