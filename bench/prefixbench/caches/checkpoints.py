"""How a slot of llama.cpp rolls window and recurrent layers back, and where it saves checkpoints for that."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    buffer: WindowBuffer | None = None  # of a window model


class Prefill(NamedTuple):
    """The part of a prompt that is computed."""

    start: int
    end: int
    user_starts: list[int]  # where the prompt's user messages begin


@dataclass(frozen=True)
class Sequence:
    """What a slot, or an entry of the host cache, holds."""

    tokens: Tokens = ""
    live_from: int = 0  # the first token that the window or recurrent layers still hold
    checkpoints: tuple[Span, ...] = ()
    buffer: WindowBuffer | None = None  # of a window model

    def loaded(self, saved: "Sequence") -> "Sequence":
        """Gives what this slot holds once it has loaded an entry of the host cache."""
        if self.buffer and saved.buffer:
            return replace(saved, buffer=self.buffer.loaded(saved.buffer))
        return saved


@dataclass(frozen=True)
class Checkpoints:
    """The rules of b9222. `current_checkpoints.py` has what changed since."""

    shape: ModelShape
    most: int = 32  # --ctx-checkpoints
    spacing_tokens: int = 8192  # one of the rules' `spacing_flags`
    batch_tokens: int = 2048  # --batch-size
    micro_batch_tokens: int = 512  # --ubatch-size
    user_mark: Tokens = ""  # the tokens with which the template starts a user's message

    @property
    def window_tokens(self) -> int:
        return self.shape.window_tokens if self.shape.kind is Kind.WINDOW else 0

    def empty(self) -> Sequence:
        """Gives what a new slot holds."""
        if not self.window_tokens:
            return Sequence()
        paddings = math.ceil((self.window_tokens + self.micro_batch_tokens) / BUFFER_PADDING_TOKENS)
        return Sequence(buffer=WindowBuffer.empty(self.window_tokens, paddings * BUFFER_PADDING_TOKENS))

    def rolled_back(self, held: Sequence, common_tokens: int, prompt_tokens: int) -> Sequence:
        """Gives what is left for a prompt that shares `common_tokens` with the slot."""
        needed_from = max(0, common_tokens - self.window_tokens)
        if 0 < common_tokens < len(held.tokens) and held.live_from >= needed_from:
            return self._restored(held, held.checkpoints, common_tokens, needed_from)
        return _cut(held, common_tokens)

    def _restored(self, held: Sequence, spans: Iterable[Span], common_tokens: int, needed_from: int) -> Sequence:
        """Goes back to the latest checkpoint that starts early enough, or else to the beginning."""
        usable = [span for span in spans if span.start < needed_from or span.start == 0]
        if not usable:
            return _cut(held, 0)
        span, live_from, buffer = usable[-1], usable[-1].start, held.buffer
        if buffer and span.buffer:
            buffer, live_from = buffer.loaded(span.buffer), span.buffer.first
        # A window's checkpoint is resumed from its last token, which is computed again.
        end = min(common_tokens, max(span.start + 1, span.end - 1))
        return _cut(replace(held, live_from=live_from, buffer=buffer), end)

    def advanced(self, held: Sequence, prompt: Tokens, tokens: Tokens, resumed_at: int) -> Sequence:
        """Gives the slot's content once it has computed `tokens`, with the checkpoints saved on the way."""
        checkpoints, done = list(held.checkpoints), len(held.tokens)
        prefill = Prefill(resumed_at, len(prompt), self._user_starts(prompt))
        buffer = held.buffer and held.buffer.cut(done)
        batch = Span(resumed_at, resumed_at)
        while batch.end < len(prompt):
            batch = Span(batch.end, self._batch_end(checkpoints, batch.end, prefill))
            if done <= batch.start < len(tokens) and self._saves(checkpoints, batch, prefill):
                span = Span(batch.start - 1, batch.start)
                if buffer:
                    span = Span(buffer.first, batch.start, self._saved_part(buffer))
                checkpoints = [*self._with_room(checkpoints, span, prefill), span]
            if buffer:
                buffer = buffer.computed(max(done, batch.start), min(batch.end, len(tokens)), self.micro_batch_tokens)
        if buffer:
            buffer = buffer.decoded(max(done, len(prompt)), len(tokens))
        live_from = buffer.first if buffer else max(held.live_from, len(tokens) - 1)
        return Sequence(tokens, live_from, tuple(checkpoints), buffer)

    def _user_starts(self, prompt: Tokens) -> list[int]:
        return []  # they make no difference to this build

    def _batch_end(self, checkpoints: list[Span], start: int, prefill: Prefill) -> int:
        """Splits the prefill as the server does. A checkpoint can be saved only before a batch."""
        offsets = (LAST_TOKENS + self.micro_batch_tokens, LAST_TOKENS, 0)
        stops = [prefill.end - min(offset, self.batch_tokens) for offset in offsets]
        return min(start + self.batch_tokens, *(stop for stop in stops if stop > start))

    def _saves(self, checkpoints: list[Span], batch: Span, prefill: Prefill) -> bool:
        if not self.most or not batch.start or batch.end < LEAST_GAP_TOKENS:
            return False
        gap = batch.start - (checkpoints[-1].end if checkpoints else 0)
        is_due = prefill.end < batch.end + self.micro_batch_tokens or 0 < self.spacing_tokens <= gap
        return is_due and (not checkpoints or gap > LEAST_GAP_TOKENS)

    def _with_room(self, checkpoints: list[Span], new: Span, prefill: Prefill) -> list[Span]:
        return checkpoints[1:] if len(checkpoints) >= self.most else checkpoints

    def _saved_part(self, buffer: WindowBuffer) -> WindowBuffer:
        return buffer

    def as_saved(self, held: Sequence) -> Sequence:
        """Gives a slot's content as the host cache stores it."""
        if not held.buffer:
            return held
        buffer = self._saved_part(held.buffer)
        return replace(held, live_from=buffer.first, buffer=buffer)

    def size_tokens(self, saved: Sequence) -> float:
        """Gives the host memory that a sequence takes, in tokens of `saved_token_bytes`."""
        shape, buffers = self.shape, [saved.buffer, *(span.buffer for span in saved.checkpoints)]
        size_bytes = len(saved.tokens) * (shape.full_bytes_per_token(VALUE_BYTES) + _cell_bytes(shape))
        size_bytes += len(buffers) * shape.state_bytes
        window_tokens = sum(buffer.size_tokens for buffer in buffers if buffer)
        size_bytes += window_tokens * (shape.window_bytes_per_token(VALUE_BYTES) + _cell_bytes(shape))
        return size_bytes / saved_token_bytes(shape)


def _cut(held: Sequence, end: int) -> Sequence:
    checkpoints = tuple(span for span in held.checkpoints if span.end - 1 <= end)
    return Sequence(held.tokens[:end], held.live_from if end else 0, checkpoints, held.buffer)
