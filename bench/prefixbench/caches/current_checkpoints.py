"""The checkpoints of current llama.cpp: it saves at user messages, and of a window model only the window."""

from dataclasses import replace

from prefixbench.caches.checkpoints import Checkpoints, Prefill, Sequence, Span
from prefixbench.caches.window_buffer import WindowBuffer
from prefixbench.core.prefix import Tokens


class CurrentCheckpoints(Checkpoints):
    def rolled_back(self, held: Sequence, common_tokens: int, prompt_tokens: int) -> Sequence:
        first_computed = min(common_tokens, prompt_tokens - 1)
        needed_from = max(0, first_computed - self.window_tokens + 2) if self.window_tokens else first_computed
        kept = replace(held, tokens=held.tokens[:common_tokens])
        if held.live_from >= needed_from:
            spans = [span for span in held.checkpoints if span.end - 1 <= common_tokens]
            kept = self._restored(held, spans, common_tokens, needed_from)
        return replace(kept, checkpoints=tuple(span for span in kept.checkpoints if span.end <= common_tokens))

    def _user_starts(self, prompt: Tokens) -> list[int]:
        starts: list[int] = []
        start = prompt.find(self.user_mark) if self.user_mark else -1
        while start >= 0:
            starts.append(start)
            start = prompt.find(self.user_mark, start + 1)
        return starts

    def _is_worth_saving(self, checkpoints: list[Span], user_start: int, prefill: Prefill) -> bool:
        if user_start == prefill.user_starts[-1] or not checkpoints:
            return True
        return user_start > checkpoints[-1].end + self.spacing_tokens

    def _batch_end(self, checkpoints: list[Span], start: int, prefill: Prefill) -> int:
        end = super()._batch_end(checkpoints, start, prefill)
        # The checkpoint that a window was resumed from ends one token past the prefill's start.
        earlier = [span for span in checkpoints if span.end <= max(start, prefill.start + 1)]
        within = (each for each in prefill.user_starts if start < each < end)
        return next((each for each in within if self._is_worth_saving(earlier, each, prefill)), end)

    def _saves(self, checkpoints: list[Span], batch: Span, prefill: Prefill) -> bool:
        if not self.most or not batch.start:
            return False
        if prefill.end < batch.end + self.micro_batch_tokens:
            return True
        return batch.start in prefill.user_starts and self._is_worth_saving(checkpoints, batch.start, prefill)

    def _with_room(self, checkpoints: list[Span], new: Span, prefill: Prefill) -> list[Span]:
        """When the list is nearly full, those of earlier requests that lie close behind another go first."""
        kept: list[Span] = []
        surplus = len(checkpoints) + 2 - self.most
        for span in checkpoints:
            is_close = bool(kept) and span.end <= kept[-1].end + self.spacing_tokens
            if surplus > 0 and is_close and span.end < prefill.start:
                surplus -= 1
            else:
                kept.append(span)
        return [span for span in super()._with_room(kept, new, prefill) if span.end != new.end]

    def _saved_part(self, buffer: WindowBuffer) -> WindowBuffer:
        return buffer.window_alone()
