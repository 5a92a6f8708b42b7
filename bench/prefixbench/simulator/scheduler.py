"""Continuous batching with chunked prefill, over a model of the cache. It knows no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from prefixbench.caches.base import CacheModel, Match
from prefixbench.core.prefix import Tokens
from prefixbench.engines.scheduling import Batching
from prefixbench.simulator.costs import Work, attended_pairs

UNKNOWN_TOKEN = chr(0xFFFFF)  # stands for generated text, which no later prompt repeats
MOST_TOKENS_AHEAD = 1024  # steps that only decode are taken together, up to this many tokens in all
LEAST_STEPS_AHEAD = 8


@dataclass(eq=False, slots=True)
class Job:
    """A request inside a server."""

    prompt: Tokens = field(repr=False)
    output: Tokens = field(repr=False)  # all that it writes but the last token, which is never computed
    slot: int | None = None  # the one that it is pinned to, and later the one that it got
    reuse: bool = True
    abandon: Callable[[], bool] | None = None  # asked after each token
    cached_tokens: int | None = None  # servers count them when a request first starts
    made_tokens: int = 0
    preemptions: int = 0
    first_token_at_s: float | None = None
    ended_at_s: float | None = None

    @property
    def tokens_left(self) -> int:
        return len(self.output) + 1 - self.made_tokens


@dataclass(eq=False, slots=True)
class _Running:
    job: Job
    match: Match  # after a preemption, its prompt includes the output so far
    computed_tokens: int
    held_tokens: int
    is_decoding: bool = False

    def computed(self) -> Tokens:
        """Gives the tokens that it has computed, as the cache knows them."""
        job, prompt = self.job, self.match.prompt
        if self.computed_tokens <= len(prompt):
            return prompt[: self.computed_tokens]
        return prompt + job.output[len(prompt) - len(job.prompt) : self.computed_tokens - len(job.prompt)]


@dataclass(slots=True)
class Batch:
    """One step, or several in which the same requests decode. `steps` may be lowered before it is completed."""

    decoding: list[_Running]
    chunks: list[tuple[_Running, int]]  # each with the tokens of its prompt that this step computes
    steps: int

    def work(self) -> Work:
        tokens, prefill_pairs, decode_pairs = len(self.decoding) * self.steps, 0.0, 0.0
        for running in self.decoding:
            decode_pairs += attended_pairs(running.computed_tokens, self.steps)
        for running, chunk_tokens in self.chunks:
            tokens += chunk_tokens
            prefill_pairs += attended_pairs(running.computed_tokens, chunk_tokens)
        return Work(self.steps, tokens, prefill_pairs, decode_pairs)


class Scheduler:
    """Requests start in the order of arrival. When memory runs out, the latest is preempted, and starts again."""

    def __init__(self, cache: CacheModel, batching: Batching) -> None:
        self.cache, self._batching = cache, batching
        self._waiting: deque[Job] = deque()
        self._running: list[_Running] = []
        self._is_blocked = False  # the first in the queue found no room, and no request has ended since

    @property
    def jobs(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def store(self, tokens: Tokens, slot: int | None) -> bool:
        """Puts tokens into the cache as a request would, but in no time. Gives False if there is no room."""
        match = self.cache.match(tokens, slot)
        if not self.cache.hold(match, len(tokens)):
            return False
        self.cache.insert(match, tokens, finished=True)
        self.cache.release(match)
        return True

    def next_batch(self) -> Batch:
        """Chooses what to compute next, and makes room for it. There must be a job."""
        if self._batching.prefills_apart:
            chunks = self._chunks(self._batching.step_tokens)
            if chunks:
                return Batch([], chunks, 1)
        else:
            decoding = self._decoding(1)
            chunks = self._chunks(max(1, self._batching.step_tokens - len(decoding)))
            if chunks:
                return Batch(decoding, chunks, 1)
        steps = self._like_steps()
        return Batch(self._decoding(steps), [], steps)

    def complete(self, batch: Batch, now_s: float) -> list[Job]:
        """Records that a batch has been computed, and gives the jobs that ended with it."""
        writers = list(batch.decoding)
        for running in batch.decoding:
            running.computed_tokens += batch.steps
        for running, chunk_tokens in batch.chunks:
            running.computed_tokens += chunk_tokens
            if running.computed_tokens == len(running.match.prompt):
                running.is_decoding = True
                writers.append(running)
                if not self._batching.shares_within_step:
                    self._share_prompt(running)
        ended = []
        for running in writers:
            job = running.job
            job.made_tokens += batch.steps
            if job.first_token_at_s is None:
                job.first_token_at_s = now_s
            if not job.tokens_left or (job.abandon and job.abandon()):
                self._stop(running, finished=True)
                self._is_blocked = False
                job.ended_at_s = now_s
                ended.append(job)
        return ended

    def _like_steps(self) -> int:
        """Gives the number of steps for which the running requests can decode with nothing else happening."""
        jobs = [running.job for running in self._running]
        if any(job.abandon for job in jobs):
            return 1
        # Room is taken for all the steps at once, which must not preempt a request long before its time.
        roomy_steps = max(LEAST_STEPS_AHEAD, self.cache.room_tokens(len(jobs)))
        return min(max(1, int(min(roomy_steps, MOST_TOKENS_AHEAD // len(jobs)))), *(job.tokens_left for job in jobs))

    def _decoding(self, steps: int) -> list[_Running]:
        """Gives the requests that have room to decode for some steps, after preempting as many as that takes."""
        decoding = []
        for running in self._running:  # preemption shortens the list from its end
            if running.is_decoding and self._make_room(running, running.computed_tokens + steps):
                decoding.append(running)
        return decoding

    def _make_room(self, running: _Running, total_tokens: int) -> bool:
        """Gives False if the request had to be preempted itself."""
        if total_tokens <= running.held_tokens:
            return True
        while not self.cache.hold(running.match, total_tokens):
            latest = self._running[-1]
            self._stop(latest, finished=False)
            latest.job.preemptions += 1
            self._waiting.appendleft(latest.job)
            self._is_blocked = True
            if latest is running:
                return False
        running.held_tokens = total_tokens
        return True

    def _chunks(self, left_tokens: int) -> list[tuple[_Running, int]]:
        """Shares a step's tokens among the prompts that have begun, and then among waiting ones."""
        while self._batching.has_slots and self._start_next():
            pass
        begun = deque(running for running in self._running if not running.is_decoding)
        chunks = []
        while left_tokens:
            running = begun.popleft() if begun else self._start_next()
            if running is None:
                break
            missing_tokens = len(running.match.prompt) - running.computed_tokens
            chunk_tokens = min(left_tokens, missing_tokens)
            chunks.append((running, chunk_tokens))
            left_tokens -= chunk_tokens
            if chunk_tokens == missing_tokens and self._batching.shares_within_step:
                self._share_prompt(running, even_if_last=bool(self._waiting))
        return chunks

    def _start_next(self) -> _Running | None:
        """Starts the first waiting request, if there is room for it."""
        batching = self._batching
        if self._is_blocked or len(self._running) >= batching.most_running:
            return None
        for job in self._waiting:
            match = self.cache.match(job.prompt + job.output[: job.made_tokens], job.slot, job.reuse)
            held_tokens = len(match.prompt) + int(batching.reserved_output_share * (job.tokens_left - 1))
            if self.cache.hold(match, held_tokens):
                self._waiting.remove(job)
                job.slot = match.slot
                if job.cached_tokens is None:
                    job.cached_tokens = match.cached_tokens
                self._running.append(_Running(job, match, match.cached_tokens, held_tokens))
                return self._running[-1]
            if not batching.has_slots:
                self._is_blocked = True
                break
        return None

    def _share_prompt(self, running: _Running, even_if_last: bool = False) -> None:
        """Lets others reuse a prompt while its request decodes. One that writes a single token ends at once."""
        if running.job.tokens_left > 1 or even_if_last:
            self.cache.insert(running.match, running.match.prompt, finished=False)

    def _stop(self, running: _Running, finished: bool) -> None:
        self.cache.insert(running.match, running.computed(), finished)
        self.cache.release(running.match)
        self._running.remove(running)
