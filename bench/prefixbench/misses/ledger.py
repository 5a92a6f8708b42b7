"""Accounts for every token of every request, in the order of sending."""

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from prefixbench.alignment import Edit, align, fingerprint
from prefixbench.chat import Call, Json, Message, Request, message_tokens, reasoning_of, request_tokens, text_of, user
from prefixbench.errors import UserError
from prefixbench.ledger_lines import Entry, Excerpt
from prefixbench.misses import changes
from prefixbench.misses.changes import Change
from prefixbench.misses.server_side import CacheFacts, ServerSide
from prefixbench.models.prompter import Prompter
from prefixbench.prefix import PrefixTree, Tokens, common_prefix

Tokenise = Callable[[Sequence[Request]], Awaitable[list[Tokens]]]
BATCH_REQUESTS = 16
MERGED_TOKENS = 1  # a prompt's last token may merge with the text that follows it
MOST_HIDDEN_EDITS = 16  # tried one by one for whether the template renders them
SCALING_ERROR = 0.1  # of a position that is scaled from another tokenizer's count
_STUB = user("x")


@dataclass
class _Thread:
    """The latest request of a conversation."""

    request: Request
    tokens: Tokens
    reply: Message | None
    sent: set[Hashable] = field(default_factory=set)


class Ledger:
    def __init__(self, facts: CacheFacts, prompter: Prompter | None, tokenise: Tokenise | None = None) -> None:
        """`tokenise` asks a server. With neither it nor `prompter`, counts are approximate."""
        self._approximate = not (tokenise or (prompter and prompter.exact))
        self._prompter = prompter or (None if tokenise else Prompter.approximate())
        self._server_tokens = tokenise
        self._tree = PrefixTree()
        self._server = ServerSide(facts)
        self._threads: dict[str, _Thread] = {}
        self._lengths: list[int] = []
        self._stub: Tokens = ""
        self._closer: Tokens = ""

    async def _tokens(self, *requests: Request) -> list[Tokens]:
        if self._server_tokens:
            return await self._server_tokens(requests)
        return self._prompter.tokens(requests) if self._prompter else []

    async def _tokens_if_accepted(self, request: Request) -> Tokens | None:
        try:
            return (await self._tokens(request))[0]
        except UserError:
            return None

    async def lines(self, calls: Iterable[tuple[Json, Call]]) -> AsyncIterator[Entry | Excerpt]:
        """Each call comes with its `arm`, `repeat`, `number` and `turn`."""
        self._stub, other = await self._tokens(Request([_STUB]), Request([user("y")]))
        self._closer = other[len(other) - common_prefix(self._stub[::-1], other[::-1]) :][:1]  # it ends a message
        pending = iter(calls)
        while batch := list(islice(pending, BATCH_REQUESTS)):
            prompts = await self._tokens(*(call.request for _, call in batch))
            for (place, call), tokens in zip(batch, prompts, strict=True):
                entry, change = await self._entry(place, call, tokens)
                yield entry
                if change:
                    yield Excerpt(
                        arm=entry.arm,
                        repeat=entry.repeat,
                        number=entry.number,
                        before=change.before,
                        after=change.after,
                    )

    async def _entry(self, place: Json, call: Call, tokens: Tokens) -> tuple[Entry, Change | None]:
        shared, source = self._tree.add(tokens, len(self._lengths))
        self._lengths.append(len(tokens))
        prompt = call.reply.prompt_tokens or len(tokens)
        scale, cached = prompt / len(tokens), call.reply.cached_tokens
        cached = cached and min(cached, prompt)
        reusable = round(shared * scale)
        extends = source >= 0 and shared == self._lengths[source]
        shrank = extends and shared < len(tokens) and prompt <= self._server.prompt_tokens_of(source)
        if shrank:  # by the server's own count, which shows a rewrite that our template does not make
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
            cause="first_request",
            ttft_s=call.reply.ttft_s,
            approximate=self._approximate or scale != 1,
        )
        self._server.account(entry, call, tokens, source, round(self._tree.size_tokens * scale))
        thread = self._threads.get(call.conversation)
        if not thread and call.branched_from:
            thread = _Thread(call.branched_from, (await self._tokens(call.branched_from))[0], None)
        edits = align(thread.request.messages if thread else (), call.request.messages)
        # A side request with a prompt of its own stands outside its conversation.
        change, sent = None, thread.sent if thread else set()
        if thread and (call.kind in ("turn", "recovery", "prewarm") or not _unrelated(call.request, edits)):
            change = await self._compare(entry, thread, call.request, tokens, edits, shrank)
        if call.kind in ("turn", "recovery"):
            sent.update(fingerprint(message) for edit in edits for message in edit.new)
            self._threads[call.conversation] = _Thread(call.request, tokens, call.reply.message, sent)
        return entry, change

    async def _compare(
        self, entry: Entry, thread: _Thread, request: Request, tokens: Tokens, edits: list[Edit], shrank: bool
    ) -> Change | None:
        """Fills in the client's part."""
        scale, kept = entry.prompt_tokens / len(tokens), common_prefix(thread.tokens, tokens)
        change = None
        if kept < len(thread.tokens) - MERGED_TOKENS:
            change = await self._earliest(thread, request, tokens, edits, kept)
        elif shrank:
            change = Change("template", "the messages grew, but the server counted no more tokens", "", "")
        if change:
            fresh = [message for edit in edits for message in _never_sent(edit, thread, request)]
            resent = max(0, entry.new_tokens - round(await self._size(fresh, request, len(tokens)) * scale))
        else:
            newer = request.messages[len(thread.request.messages) :]
            if newer and newer[0]["role"] == "assistant":
                end = tokens.find(self._closer, kept) if self._closer else -1
                end = kept + message_tokens(newer[0]) if end < 0 else end
                entry.reply_tokens = max(0, min(0, round(end * scale) - entry.prompt_tokens) + entry.new_tokens)
                change = await self._reasoning_left_out(thread, request, tokens)
            resent, entry.reply_tokens = (entry.reply_tokens, 0) if change else (0, entry.reply_tokens)
        entry.cause, entry.where = (change.cause, change.where) if change else ("append", None)
        entry.new_tokens -= resent
        if entry.cause == "template":
            entry.resent_template_tokens = resent
        else:
            entry.resent_client_tokens = resent
        return change

    async def _earliest(
        self, thread: _Thread, request: Request, tokens: Tokens, edits: list[Edit], kept: int
    ) -> Change | None:
        """Each change is undone in turn, which shows where in the prompt it lies, or that it is not rendered."""

        async def position(change: Change) -> int | None:
            undone = change.undone and await self._tokens_if_accepted(change.undone)
            return None if undone == tokens else common_prefix(undone, tokens) if undone else kept

        previous, found = thread.request, []
        for change in (changes.tools_change(previous, request), changes.options_change(previous, request)):
            if change and (at := await position(change)) is not None:
                found.append((at, change))
        for tried, change in enumerate(changes.message_changes(previous, request, edits)):
            if (at := await position(change) if tried < MOST_HIDDEN_EDITS else kept) is not None:
                found.append((at, change))
                break
        at, change = min(found, key=lambda pair: pair[0], default=(0, None))
        if change and at <= kept + MERGED_TOKENS:
            return change
        no_reply = bool(edits) and bool(edits[-1].new) and edits[-1].new[0]["role"] != "assistant"
        if no_reply and len(thread.tokens) - kept <= len(self._stub):
            return None  # only the opening of a reply is gone, which the client did not send back
        if not self._prompter:
            return Change("template", f"the template rewrites the prompt from token {kept:,}", "", "")
        rendered = map(self._prompter.render, (previous, request))
        return changes.template_change(next(rendered), next(rendered), self._prompter.template, request.tools)

    async def _reasoning_left_out(self, thread: _Thread, request: Request, tokens: Tokens) -> Change | None:
        """The server holds the reasoning that it wrote, so a reply that comes back without it misses."""
        index, written = len(thread.request.messages), thread.reply or {}
        returned = request.messages[index]
        if not reasoning_of(written) or reasoning_of(returned) or text_of(written).strip() != text_of(returned).strip():
            return None
        messages = list(request.messages)
        messages[index] = {**returned, "reasoning_content": reasoning_of(written)}
        if await self._tokens_if_accepted(replace(request, messages=messages)) == tokens:
            return None
        texts = changes.excerpts(reasoning_of(written), text_of(returned))
        return Change("reasoning_dropped", f"message {index} (assistant)", *texts)

    async def _size(self, fresh: list[Message], request: Request, prompt_tokens: int) -> float:
        """The tokens that these messages add to a prompt."""
        if not fresh:
            return 0
        late = [{**m, "role": "user"} if m["role"] in ("system", "developer") else m for m in fresh]
        if alone := await self._tokens_if_accepted(Request([_STUB, *late], options=request.options)):
            return len(alone) - len(self._stub)
        return prompt_tokens * sum(map(message_tokens, fresh)) / request_tokens(request)


def _unrelated(request: Request, edits: list[Edit]) -> bool:
    return sum(len(edit.new) for edit in edits) == len(request.messages)


def _never_sent(edit: Edit, thread: _Thread, request: Request) -> Sequence[Message]:
    """An edited message counts as resent, but for what was added at its end."""
    if edit.same_message:
        added = changes.growth(edit)
        return [user(added)] if added else []
    if not edit.old and edit.end == len(request.messages):
        return edit.new
    return [message for message in edit.new if fingerprint(message) not in thread.sent]
