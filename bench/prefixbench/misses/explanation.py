"""`prefixbench explain`: the ledger of a log or a run folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec

from prefixbench.chat import Call, Json, Reply
from prefixbench.errors import UserError, several
from prefixbench.ledger_lines import Entry, Excerpt
from prefixbench.logs.log import read_log
from prefixbench.loop import run_loop
from prefixbench.misses.findings import counted, findings, totals
from prefixbench.misses.ledger import Ledger
from prefixbench.misses.server_side import CacheFacts, inferred_block_tokens
from prefixbench.models import Model, find_model, template_file
from prefixbench.models.prompter import Dialect, Prompter
from prefixbench.prompts import calls_of
from prefixbench.records import Pass, Prompt, Record
from prefixbench.rounds import resent_openings
from prefixbench.store import read_lines, read_meta
from prefixbench.truncation import too_short

CHANCE_TOKENS = 64  # a template's preamble may be cached by any earlier request


@dataclass
class Explanation:
    entries: list[Entry] = field(default_factory=list)
    excerpts: dict[tuple[str, int, int], Excerpt] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, lines: Iterable[Entry | Excerpt]) -> None:
        for line in lines:
            if isinstance(line, Entry):
                self.entries.append(line)
            else:
                self.excerpts[line.arm, line.repeat, line.number] = line

    @property
    def requests(self) -> list[Json]:
        """A dict for each request, in the order of sending."""
        rows = []
        for entry in self.entries:
            excerpt = self.excerpts.get((entry.arm, entry.repeat, entry.number))
            texts = {"before": excerpt and excerpt.before, "after": excerpt and excerpt.after}
            rows.append(msgspec.structs.asdict(entry) | texts)
        return rows

    @property
    def ledger(self) -> list[Json]:
        """The totals of each arm. A log is one arm."""
        ordered = sorted(counted(self.entries), key=lambda entry: entry.arm)
        arms = {arm: totals(list(entries)) for arm, entries in groupby(ordered, lambda entry: entry.arm)}
        return [{"arm": arm, **arms[arm]} for arm in dict.fromkeys(e.arm for e in self.entries) if arm in arms]

    @property
    def findings(self) -> list[Json]:
        return findings(counted(self.entries), self.excerpts)


def explain(path: str | Path, model: str | None = None, chat_template: str | Path | None = None) -> Explanation:
    """Explains a run folder, or any log that `workload.path` takes."""
    found = find_model(model) if model else None
    prompter = _prompter(found, template_file(str(chat_template or ""), found))
    if (Path(path) / "run.json").is_file():
        explanation = _of_run(Path(path), prompter)
    else:
        explanation = _of_log(path, prompter, bool(found and found.needs_checkpoints))
    if any(entry.approximate for entry in explanation.entries):
        how = "give --model for exact ones" if not model else "the model's counts differ from the server's"
        explanation.notes.append(f"Token positions are approximate, and scaled to any recorded usage: {how}.")
    if unknown := sum(entry.cached_tokens is None for entry in explanation.entries):
        explanation.notes.append(
            f"Cached tokens are not reported for {several(unknown, 'request')}, so the server's part is unknown. "
            "vLLM needs --enable-prompt-tokens-details, SGLang --enable-cache-report, and a stream include_usage."
        )
    return explanation


def _prompter(model: Model | None, template: Path | None) -> Prompter | None:
    text = template.read_text(encoding="utf-8-sig") if template else model and model.own_template
    if not model:
        return Prompter.approximate(text) if text else None
    if not model.has_tokenizer or not text:
        raise UserError(
            f"{model.name} lacks a tokenizer.json or a chat template: name the original model's repository."
        )
    return Prompter.of_model(model, text, Dialect())


def _lines(ledger: Ledger, calls: Iterable[tuple[Json, Call]]) -> list[Entry | Excerpt]:
    async def collect() -> list[Entry | Excerpt]:
        return [line async for line in ledger.lines(calls)]

    return run_loop(collect())


def cache_facts(server: Json) -> CacheFacts:
    """From a server's description in run.json."""
    return CacheFacts(
        server["block_tokens"], False, server["cache_tokens"], server["caching"], server["needs_checkpoints"]
    )


async def arm_ledger(
    new_ledger: Callable[[], Ledger], prompts: Iterable[Prompt], records: Iterable[Record]
) -> list[Entry | Excerpt]:
    """Accounts for one repeat of an arm. Each round began with a cache that held only the resent openings."""
    lines: list[Entry | Excerpt] = []
    openings: list[tuple[Json, Call]] = []
    for _, pairs in groupby(calls_of(prompts, records), lambda pair: pair[0].round):
        own = [(_place(record), call) for record, call in pairs if record.kind != "probe"]
        resent = resent_openings(openings)
        earlier = {place["number"] for place, _ in resent}
        lines += [line async for line in new_ledger().lines([*resent, *own]) if line.number not in earlier]
        for place, call in own:
            if call.kind == "turn" and place["turn"] == 0:
                openings.append((place, replace(call, reply=Reply(prompt_tokens=call.reply.prompt_tokens))))
    return lines


def _place(record: Record) -> Json:
    return {"arm": record.arm, "repeat": record.repeat, "number": record.number, "turn": record.turn}


def _of_run(folder: Path, prompter: Prompter | None) -> Explanation:
    """The stored ledger, and for the arms that have none, one from the stored prompts."""
    meta, explanation = read_meta(folder), Explanation()
    if meta["source"] == "simulated":
        explanation.notes.append("This run is simulated: its cached counts and any times come from a model.")
    explanation.notes += [f"{each.arm} failed: {each.error}" for each in read_lines(folder, Pass) if each.error]
    if not prompter:
        explanation.add([*read_lines(folder, Entry), *read_lines(folder, Excerpt)])
    done = {(entry.arm, entry.repeat) for entry in explanation.entries}
    passes: dict[tuple[str, int], tuple[list[Prompt], list[Record]]] = {}
    for record in read_lines(folder, Record):
        if (record.arm, record.repeat) not in done:
            passes.setdefault((record.arm, record.repeat), ([], []))[1].append(record)
    for prompt in read_lines(folder, Prompt) if passes else ():
        if (prompt.arm, prompt.repeat) in passes:
            passes[prompt.arm, prompt.repeat][0].append(prompt)
    for (arm, _), (prompts, records) in passes.items():
        if not prompts:
            raise UserError(f"{folder} has no text/prompts.jsonl, so only its stored ledger can be shown, not {arm}.")
        facts = cache_facts(meta["servers"][meta["arms"][arm]["server"]])
        explanation.add(run_loop(arm_ledger(partial(Ledger, facts, prompter), prompts, records)))
    if not explanation.entries:
        raise UserError(f"{folder} holds no request that succeeded.")
    return explanation


def _of_log(path: str | Path, prompter: Prompter | None, needs_checkpoints: bool) -> Explanation:
    log = read_log(path)
    block_tokens = inferred_block_tokens(log.calls)
    facts = CacheFacts(block_tokens, block_tokens is not None, needs_checkpoints=needs_checkpoints)
    turns: Counter[str] = Counter()

    def place(number: int, call: Call) -> tuple[Json, Call]:
        turns[call.conversation] += 1
        return {"arm": Path(path).name, "number": number, "turn": turns[call.conversation] - 1}, call

    explanation = Explanation(notes=log.notes)
    explanation.add(_lines(Ledger(facts, prompter), (place(*numbered) for numbered in enumerate(log.calls))))
    explanation.notes += _doubts(log.calls, explanation.entries)
    return explanation


def _doubts(calls: Sequence[Call], entries: Sequence[Entry]) -> list[str]:
    """Signs that the log's own counts cannot be trusted."""
    pairs = list(zip(calls, entries, strict=True))
    signs = {
        "more tokens are cached than the prompt has, so that server's counts are inflated": sum(
            (call.reply.cached_tokens or 0) > entry.prompt_tokens for call, entry in pairs
        ),
        "text that is new to this log was cached: the cache was already warm, or its counts are inflated": sum(
            entry.cause == "first_request" and (entry.cached_tokens or 0) > entry.reusable_tokens + CHANCE_TOKENS
            for entry in entries
        ),
        "far fewer tokens were counted than the text needs, so the server seems to have cut the prompt": sum(
            too_short(call.request, call.reply) for call in calls
        ),
    }
    return [f"In {several(count, 'request')}, {sign}." for sign, count in signs.items() if count]
