"""Finds what the client or the template changed since a conversation's last request, and what that cost."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from prefixbench.core.alignment import Edit, fingerprint
from prefixbench.core.causes import Cause, Detail
from prefixbench.core.differences import (
    LEAST_MOVED_CHARS,
    Difference,
    Part,
    differences,
    growth,
    message_difference,
    slight_cause,
)
from prefixbench.core.estimate import message_tokens
from prefixbench.core.messages import Message, functions_of, map_text, reasoning_of, text_of, user, without_fields
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Call
from prefixbench.core.similarity import differing_middles
from prefixbench.misses.rendering import Renderer, by_template, local_time
from prefixbench.results.ledger_lines import Entry

MERGED_TOKENS = 1  # a prompt's last token may merge with the text that follows it
MOST_HIDDEN_EDITS = 16  # tried one by one for whether the template renders them
REPLY_OPENING_TOKENS = 24  # the most that a template puts at the end of a prompt to open the reply


@dataclass
class Latest:
    """The latest request of a conversation."""

    call: Call
    tokens: Tokens
    sent: set[Hashable] = field(default_factory=set)  # all messages that the conversation has sent
    asked_at_tokens: int | None = None  # the size of the last prompt that ended in a user's message


@dataclass
class Step:
    """One request beside the previous one of its conversation."""

    renderer: Renderer
    previous: Latest
    call: Call
    tokens: Tokens
    edits: list[Edit]

    async def account(self, entry: Entry, count_shrank: bool) -> tuple[Difference | None, int]:
        """Returns the difference that broke the prefix, and how many of the entry's new tokens were sent before."""
        scale, kept = entry.prompt_tokens / len(self.tokens), common_prefix(self.previous.tokens, self.tokens)
        found = None
        if kept < len(self.previous.tokens) - MERGED_TOKENS:
            found = await self._earliest(kept)
        elif count_shrank:
            found = self.unrendered() or by_template("rewrites the prompt: the server's count did not grow")
        if found:
            fresh_tokens = await self.renderer.size(self._never_sent(), self.call.request, len(self.tokens))
            return found, max(0, entry.new_tokens - round(fresh_tokens * scale))
        newer = self.call.request.messages[len(self.previous.call.request.messages) :]
        if not newer or newer[0]["role"] != "assistant":
            return None, 0
        end = self.tokens.find(self.renderer.closer, kept) if self.renderer.closer else -1
        if end < 0:
            end = kept + message_tokens(newer[0])
        behind_reply = max(0, entry.prompt_tokens - round(end * scale))
        entry.reply_tokens = max(0, entry.new_tokens - behind_reply)
        if not entry.reply_tokens:
            return None, 0
        found, intact = await self._altered_reply()
        resent = min(entry.reply_tokens, max(0, round((end - intact) * scale))) if found else 0
        entry.reply_tokens -= resent
        return found, resent

    def unrendered(self) -> Difference | None:
        """Returns a difference between the requests, whether or not our template renders it."""
        return next(differences(self.previous.call.request, self.call.request, self.edits), None)

    def signs_of_the_template(self, cached_tokens: int, block_tokens: int) -> Difference | None:
        """Recognises, by where the server's hit ends, a template that is not the one we rendered."""
        asked_at, earlier = self.previous.asked_at_tokens, self.previous.call
        new_question = any(m["role"] == "user" for m in self.call.request.messages[len(earlier.request.messages) :])
        margin = REPLY_OPENING_TOKENS + block_tokens
        if new_question and asked_at and cached_tokens and -MERGED_TOKENS <= asked_at - cached_tokens < margin:
            what = "drops earlier reasoning, as the hit ends at the first reply to the previous user message"
            return by_template(what, Detail.TEMPLATE_DROPS_REASONING)
        before, now = local_time(earlier), local_time(self.call)
        if before and now and cached_tokens and before.date() != now.date() and (now - before).total_seconds() < 3600:
            return by_template("writes the date, which turned between the two requests", Detail.TEMPLATE_DATE)
        return None

    async def _earliest(self, kept: int) -> Difference | None:
        """Undoes each difference in turn, which shows where in the prompt it lies, or that it is not rendered."""
        placed: list[tuple[int, Difference]] = []
        for tried, found in enumerate(differences(self.previous.call.request, self.call.request, self.edits)):
            undone = None
            if found.undone and tried < MOST_HIDDEN_EDITS:
                undone = await self.renderer.tokens_if_accepted(found.undone, local_time(self.call))
            if undone == self.tokens:
                continue
            placed.append((common_prefix(undone, self.tokens) if undone else kept, found))
            if found.part is Part.MESSAGES:
                break
        position, earliest = min(placed, key=lambda pair: pair[0], default=(0, None))
        if earliest and position <= kept + MERGED_TOKENS:
            return earliest
        newest = self.edits[-1].new if self.edits else ()
        no_reply = bool(newest) and newest[0]["role"] != "assistant"
        if no_reply and len(self.previous.tokens) - kept <= self.renderer.stub_tokens:
            return None  # only the opening of a reply is gone, which the client did not send back
        return self.renderer.template_difference(self.previous.call, self.call, kept)

    async def _altered_reply(self) -> tuple[Difference | None, int]:
        """Compares the reply that came back with the one the server wrote and holds, and says where they part."""
        request, written = self.call.request, self.previous.call.reply.message
        index = len(self.previous.call.request.messages)
        returned = request.messages[index]
        is_known = text_of(written) or functions_of(written) or reasoning_of(written)
        same = fingerprint(written) == fingerprint(returned)
        if not is_known or written is returned or (same and "reasoning" not in returned):
            return None, 0
        messages = list(request.messages)
        messages[index] = {**written, "reasoning_content": reasoning_of(written)} if reasoning_of(written) else written
        held = await self.renderer.tokens_if_accepted(replace(request, messages=messages), local_time(self.call))
        if held is None or held == self.tokens:
            return None, 0
        if same:  # the reasoning came back under a key that this server does not read
            returned = without_fields(returned, "reasoning")
        found = message_difference(written, returned, index)
        detail = None if found.cause is Cause.REASONING_DROPPED else Detail.REPLY_ALTERED
        found = replace(found, where=f"{found.where} is not as the model wrote it", detail=detail)
        return found, common_prefix(held, self.tokens)

    def _never_sent(self) -> list[Message]:
        """Returns the new messages, without the text that only moved into them."""
        fresh = [message for edit in self.edits for message in self._brought_by(edit)]
        passages = []
        for edit in self.edits:
            if edit.same_message:
                passages.append(differing_middles(text_of(edit.old[0]), text_of(edit.new[0]))[0].strip())
            else:
                passages += [text_of(message) for message in edit.old if message["role"] != "tool"]
        passages = [passage for passage in passages if len(passage) >= LEAST_MOVED_CHARS][-MOST_HIDDEN_EDITS:]
        return [map_text(message, partial(_without, passages)) for message in fresh] if passages else fresh

    def _brought_by(self, edit: Edit) -> Sequence[Message]:
        """An edited message counts as resent, but for what was added to it at the end of the prompt."""
        at_end = edit.end == len(self.call.request.messages)
        if not edit.same_message:
            if at_end and not edit.old:
                return edit.new
            return [message for message in edit.new if fingerprint(message) not in self.previous.sent]
        before, after = text_of(edit.old[0]), text_of(edit.new[0])
        added = growth(edit)
        if not added and at_end and not slight_cause(before, after):
            old_lines = set(before.splitlines())
            middle = differing_middles(before, after)[1]
            added = "\n".join(line for line in middle.splitlines() if line not in old_lines)
        return [user(added)] if added else []


def _without(passages: list[str], text: str) -> str:
    for passage in passages:
        text = text.replace(passage, "")
    return text
