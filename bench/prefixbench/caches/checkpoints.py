"""How a slot of llama.cpp rolls window and recurrent layers back, and where it saves checkpoints for that."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from prefixbench.caches.rules import LlamaCppRules
from prefixbench.caches.window_buffer import WindowBuffer
from prefixbench.core.prefix import Tokens
from prefixbench.models.shape import Kind, ModelShape

LAST_TOKENS = 4  # a prompt's last checkpoint lies this far before its end
LEAST_GAP_TOKENS = 64
BUFFER_PADDING_TOKENS = 256
VALUE_BYTES = 2


def _cell_bytes(shape: ModelShape) -> int:
    """A saved sequence also notes each token's position and owner. In Qwen3.5, a position has three parts."""
    return 20 if shape.kind is Kind.RECURRENT else 12


def saved_token_bytes(shape: ModelShape) -> int:
    """Gives the host memory for one token that every attention layer keeps."""
    return shape.kv_bytes_per_token(VALUE_BYTES) + _cell_bytes(shape)


class Span(NamedTuple):
    """The tokens that window layers hold. A recurrent state counts as holding its last token alone."""

    start: int
    end: int
    buffer: WindowBuffer | None = None  # of a checkpoint that saves the whole buffer


@dataclass(frozen=True)
class Sequence:
    """What a slot, or an entry of the host cache, holds."""

    tokens: Tokens = ""
    live_from: int = 0  # the first token that the window or recurrent layers still hold
    checkpoints: tuple[Span, ...] = ()
    buffer: WindowBuffer | None = None  # where the rules save it whole

    def loaded(self, saved: "Sequence") -> "Sequence":
        """Gives what this slot holds once it has loaded an entry of the host cache."""
        if self.buffer and saved.buffer:
            return replace(saved, buffer=self.buffer.loaded(saved.buffer))
        return saved


@dataclass(frozen=True)
class Checkpoints:
    shape: ModelShape
    rules: LlamaCppRules
    most: int = 32  # --ctx-checkpoints
    spacing_tokens: int = 8192  # one of the rules' `spacing_flags`
    batch_tokens: int = 2048  # --batch-size
    micro_batch_tokens: int = 512  # --ubatch-size
    user_mark: Tokens = ""  # the tokens with which the template starts a user's message

    @property
    def _window_tokens(self) -> int:
        return self.shape.window_tokens if self.shape.kind is Kind.WINDOW else 0

    @property
    def _buffer_tokens(self) -> int:
        if not self._window_tokens:
            return 1
        wanted = self._window_tokens + self.micro_batch_tokens
        return math.ceil(wanted / BUFFER_PADDING_TOKENS) * BUFFER_PADDING_TOKENS

    def empty(self) -> Sequence:
        """Gives what a new slot holds."""
        if self._window_tokens and self.rules.saves_whole_buffer:
            return Sequence(buffer=WindowBuffer.empty(self._window_tokens, self._buffer_tokens))
        return Sequence()

    def rolled_back(self, held: Sequence, common_tokens: int) -> Sequence:
        """Gives what is left for a prompt that shares `common_tokens` with the slot."""
        needed_from = max(0, common_tokens - self._window_tokens)
        end, live_from, buffer = common_tokens, held.live_from, held.buffer
        if 0 < common_tokens < len(held.tokens) and live_from >= needed_from:
            usable = [span for span in held.checkpoints if self._serves(span, common_tokens, needed_from)]
            end = live_from = 0
            if usable:
                live_from = usable[-1].start
                # A window's checkpoint is resumed from its last token, which is computed again.
                end = min(common_tokens, max(live_from + 1, usable[-1].end - 1))
                if buffer and usable[-1].buffer:
                    buffer = buffer.loaded(usable[-1].buffer)
        checkpoints = tuple(span for span in held.checkpoints if span.end - 1 <= end)
        return Sequence(held.tokens[:end], live_from if end else 0, checkpoints, buffer)

    def _serves(self, span: Span, common_tokens: int, needed_from: int) -> bool:
        if self.rules.saves_whole_buffer:
            return span.start < needed_from or span.start == 0
        return span.end <= common_tokens

    def advanced(self, held: Sequence, prompt: Tokens, tokens: Tokens, resumed_at: int) -> Sequence:
        """Gives the slot's content once it has computed `tokens`, with the checkpoints saved on the way."""
        checkpoints, user_starts = list(held.checkpoints), self._user_starts(prompt)
        done, live_from = len(held.tokens), held.live_from
        buffer = held.buffer and held.buffer.cut(done)
        for batch in self._batches(resumed_at, len(prompt), user_starts):
            if done <= batch.start < len(tokens) and self._saves(checkpoints, batch, len(prompt), user_starts):
                first = buffer.first if buffer else max(live_from, batch.start - max(1, self._window_tokens))
                self._make_room(checkpoints)
                checkpoints.append(Span(first, batch.start, buffer))
            if buffer:
                buffer = buffer.computed(max(done, batch.start), min(batch.end, len(tokens)), self.micro_batch_tokens)
        if buffer:
            buffer = buffer.decoded(max(done, len(prompt)), len(tokens))
        live_from = buffer.first if buffer else max(live_from, len(tokens) - self._buffer_tokens)
        return Sequence(tokens, live_from, tuple(checkpoints), buffer)

    def _user_starts(self, prompt: Tokens) -> list[int]:
        starts: list[int] = []
        if self.user_mark and not self.rules.saves_periodically:
            start = prompt.find(self.user_mark)
            while start >= 0:
                starts.append(start)
                start = prompt.find(self.user_mark, start + 1)
        return starts

    def _batches(self, start: int, prompt_tokens: int, user_starts: list[int]) -> list[Span]:
        """Splits the prefill as the server does. A checkpoint can be saved only before a batch."""
        offsets = (LAST_TOKENS + self.micro_batch_tokens, LAST_TOKENS)
        stops = [prompt_tokens - min(offset, self.batch_tokens) for offset in offsets]
        batches = []
        for stop in sorted([*stops, *user_starts, prompt_tokens]):
            while start < stop:
                batches.append(Span(start, min(stop, start + self.batch_tokens)))
                start = batches[-1].end
        return batches

    def _saves(self, checkpoints: list[Span], batch: Span, prompt_tokens: int, user_starts: list[int]) -> bool:
        if not self.most or not batch.start or batch.end < LEAST_GAP_TOKENS:
            return False
        gap = batch.start - (checkpoints[-1].end if checkpoints else 0)
        is_near_end = prompt_tokens < batch.end + self.micro_batch_tokens
        if self.rules.saves_periodically:
            is_due = is_near_end or 0 < self.spacing_tokens <= gap
            return is_due and (not checkpoints or gap > LEAST_GAP_TOKENS)
        if batch.start in user_starts and (not checkpoints or gap > self.spacing_tokens):
            return True
        return gap > 0 and (is_near_end or batch.start in user_starts[-1:])

    def _make_room(self, checkpoints: list[Span]) -> None:
        if len(checkpoints) < self.most:
            return
        if not self.rules.saves_periodically:  # close neighbours go before the oldest
            for index in range(1, len(checkpoints) - 1):
                if checkpoints[index].end - checkpoints[index - 1].end <= self.spacing_tokens:
                    del checkpoints[index]
                    return
        del checkpoints[0]

    def size_tokens(self, held: Sequence) -> float:
        """Gives the host memory that a sequence takes, in tokens of `saved_token_bytes`."""
        shape, spans = self.shape, [Span(held.live_from, len(held.tokens)), *held.checkpoints]
        size_bytes = len(held.tokens) * (shape.full_bytes_per_token(VALUE_BYTES) + _cell_bytes(shape))
        size_bytes += len(spans) * shape.state_bytes
        if self._window_tokens:
            window_bytes = shape.window_bytes_per_token(VALUE_BYTES) + _cell_bytes(shape)
            size_bytes += sum(span.end - span.start for span in spans) * window_bytes
        return size_bytes / saved_token_bytes(shape)
