"""`prefixbench explain`: the ledger of a log or a run folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from prefixbench.core.engine_names import ENGINE_NAMES
from prefixbench.core.errors import UserError, several, unknown
from prefixbench.core.event_loop import run_loop
from prefixbench.core.messages import Json
from prefixbench.core.requests import Call, Reply
from prefixbench.engines.facts import facts_of
from prefixbench.logs.log import read_log
from prefixbench.misses.ledger import Ledger, OnRefusal
from prefixbench.misses.log_counts import doubts_about_counts, suspect_counts
from prefixbench.misses.rendering import local_time
from prefixbench.misses.result import Explanation
from prefixbench.misses.savings import repair_savings
from prefixbench.misses.server_side import CacheFacts, cache_facts, inferred_block_tokens
from prefixbench.models import Model, find_model, template_file
from prefixbench.models.prompter import Prompter
from prefixbench.models.shape import Kind
from prefixbench.results.files import read_lines, read_meta
from prefixbench.results.ledger_lines import Entry, Excerpt
from prefixbench.results.lines import PassResult, Prompt, Record
from prefixbench.results.prompts import calls_of
from prefixbench.results.rounds import resent_openings

__all__ = ["Explanation", "arm_ledger", "cache_facts", "explain"]

MOST_NAMED_REFUSALS = 10
WHAT_IF = "This is what the given template would allow. The recorded counts, which came from another, are set aside."


@dataclass(frozen=True)
class _Choice:
    """The model and the template that the user named."""

    model: Model | None
    template: str | None
    asks_what_if: bool

    def prompter(self, engine: str | None) -> Prompter:
        dialect = facts_of(engine).dialect
        if not self.model:
            return Prompter.approximate(self.template, dialect)
        if not self.model.has_tokenizer or not self.template:
            raise UserError(
                f"{self.model.name} lacks a tokenizer.json or a chat template: name the original model's repository."
            )
        return Prompter.of_model(self.model, self.template, dialect)


@dataclass
class _Refusals:
    """Collects the requests that the template refuses."""

    sentences: list[str] = field(default_factory=list)

    def add(self, place: Json, call: Call, error: UserError) -> None:
        name = f"Request {place['number']} of {place['arm']} ({call.conversation}, turn {place['turn']})"
        self.sentences.append(f"{name} is left out. {error}")

    def report(self, explanation: Explanation) -> None:
        if self.sentences and not explanation.entries:
            raise UserError(f"No request can be rendered. {self.sentences[0]}")
        for sentence in self.sentences[:MOST_NAMED_REFUSALS]:
            explanation.add_gap(sentence)
        if len(self.sentences) > MOST_NAMED_REFUSALS:
            explanation.add_gap(f"The template refuses {several(len(self.sentences), 'request')} in all.")


def explain(
    path: str | Path, model: str | None = None, chat_template: str | Path | None = None, server: str | None = None
) -> Explanation:
    """Explains a run folder, or any log that `workload.path` takes. `server` is the engine of a log that names none."""
    server = server and server.lower()
    if server and server not in ENGINE_NAMES:
        raise unknown("server", server, ENGINE_NAMES)
    found = find_model(model) if model else None
    file = template_file(str(chat_template or ""), found)
    template = file.read_text(encoding="utf-8-sig") if file else found.own_template if found else None
    choice = _Choice(found, template, asks_what_if=bool(chat_template))
    is_run = (Path(path) / "run.json").is_file()
    explanation = _of_run(Path(path), choice) if is_run else _of_log(path, choice, server)
    if any(entry.approximate for entry in explanation.entries):
        how = "give --model for exact ones" if not model else "the model's counts differ from the server's"
        explanation.notes.append(f"Token positions are approximate, and scaled to any recorded usage: {how}.")
    uncounted = sum(entry.cached_tokens is None for entry in explanation.entries)
    if uncounted and WHAT_IF not in explanation.notes:
        explanation.notes.append(
            f"Cached tokens are not reported for {several(uncounted, 'request')}, so the server's part is unknown. "
            "vLLM needs --enable-prompt-tokens-details, SGLang --enable-cache-report, and a stream include_usage."
        )
    return explanation


async def arm_ledger(
    new_ledger: Callable[[], Ledger],
    prompts: Iterable[Prompt],
    records: Iterable[Record],
    on_refusal: OnRefusal | None = None,
    resends_openings: bool = True,
) -> list[Entry | Excerpt]:
    """Accounts for one repeat of an arm. Each round began with a cache that held only the resent openings."""
    lines: list[Entry | Excerpt] = []
    openings: list[tuple[Json, Call]] = []
    for _, pairs in groupby(calls_of(prompts, records), lambda pair: pair[0].round):
        own = [(_place(record), call) for record, call in pairs if record.kind != "probe"]
        resent = resent_openings(openings)
        earlier = {place["number"] for place, _ in resent}
        lines += [line async for line in new_ledger().lines([*resent, *own], on_refusal) if line.number not in earlier]
        for place, call in own:
            if resends_openings and call.kind == "turn" and place["turn"] == 0:
                openings.append((place, replace(call, reply=Reply(prompt_tokens=call.reply.prompt_tokens))))
    return lines


def _place(record: Record) -> Json:
    return {"arm": record.arm, "repeat": record.repeat, "number": record.number, "turn": record.turn}


def _of_run(folder: Path, choice: _Choice) -> Explanation:
    """Gives the stored ledger, and for the arms that have none, one from the stored prompts."""
    meta, explanation, refusals = read_meta(folder), Explanation(), _Refusals()
    if meta["source"] == "simulated":
        explanation.notes.append("This run is simulated: its cached counts and any times come from a model.")
    if choice.asks_what_if:
        explanation.notes.append(WHAT_IF)
    if not (choice.model or choice.template):
        explanation.add([*read_lines(folder, Entry), *read_lines(folder, Excerpt)])
    done = {(entry.arm, entry.repeat) for entry in explanation.entries}
    records = read_lines(folder, Record)
    passes: dict[tuple[str, int], tuple[list[Prompt], list[Record]]] = {}
    for record in records:
        if choice.asks_what_if:
            record.prompt_tokens = record.cached_tokens = record.ttft_s = None
        if (record.arm, record.repeat) not in done:
            passes.setdefault((record.arm, record.repeat), ([], []))[1].append(record)
    stored_prompts = read_lines(folder, Prompt) if passes else []
    for prompt in stored_prompts:
        if (prompt.arm, prompt.repeat) in passes:
            passes[prompt.arm, prompt.repeat][0].append(prompt)
    prompters: dict[str | None, Prompter] = {}
    for (arm, _), (prompts, own_records) in passes.items():
        if not prompts:
            raise UserError(f"{folder} has no text/prompts.jsonl, so only its stored ledger can be shown, not {arm}.")
        facts = cache_facts(dict(meta["servers"][meta["arms"][arm]["server"]]))
        prompters[facts.engine] = prompters.get(facts.engine) or choice.prompter(facts.engine)
        new_ledger = partial(Ledger, facts, prompters[facts.engine])
        resends_openings = meta["arms"][arm]["workload"]["kind"] != "command"
        explanation.add(run_loop(arm_ledger(new_ledger, prompts, own_records, refusals.add, resends_openings)))
    refusals.report(explanation)
    if not explanation.entries:
        raise UserError(f"{folder} holds no request that succeeded.")
    for gap in _gaps_of_run(dict(meta), read_lines(folder, PassResult), records):
        explanation.add_gap(gap)
    return explanation


def _gaps_of_run(meta: Json, passes: Sequence[PassResult], records: Sequence[Record]) -> list[str]:
    gaps = []
    for each in passes:
        if each.status != "ok" or each.error:
            gaps.append(f"{each.arm} {'was skipped' if each.status == 'skipped' else 'failed'}: {each.error}")
    ended = Counter(arm for arm, _ in {(each.arm, each.repeat) for each in passes})
    repeats = meta["config"].get("repeats") or 1
    gaps += [f"{arm} did not run to its end." for arm in meta["arms"] if ended[arm] < repeats]
    failed = Counter(each.arm for each in records if each.status == "error" and not each.abandoned)
    return gaps + [f"{arm} had {several(count, 'failed request')}." for arm, count in failed.items()]


def _of_log(path: str | Path, choice: _Choice, server: str | None) -> Explanation:
    log = read_log(path, server=server, template=choice.template)
    explanation, calls = Explanation(notes=log.notes, is_log=True), log.calls
    if log.left_out:
        explanation.add_gap(f"Some of the log could not be read, and is left out: {log.left_out}.")
    named = Counter(call.server for call in calls if call.server)
    engine = named.most_common(1)[0][0] if named else server
    prompter = choice.prompter(engine)
    suspects = suspect_counts(calls)
    cut = suspects.cut
    if suspects.unfit:
        explanation.add_gap(
            f"In {several(len(suspects.unfit), 'request')}, the logged usage does not fit the text, and is set aside."
        )
        for number in suspects.unfit:
            calls[number] = replace(calls[number], reply=Reply(calls[number].reply.message))
    if cut:
        explanation.add_gap(
            f"In {several(len(cut), 'request')}, fewer tokens were counted than the text needs, so the server seems "
            "to have cut the prompt."
        )
    if choice.asks_what_if and not _reproduces_counts(prompter, calls):
        explanation.notes.append(WHAT_IF)
        calls, cut = [replace(call, reply=Reply(call.reply.message)) for call in calls], set()
    _size_attachments(prompter, [call for number, call in enumerate(calls) if number not in cut])
    turns: Counter[str] = Counter()
    placed = []
    for number, call in enumerate(calls):
        place = {"arm": Path(path).name, "number": number, "turn": turns[call.conversation], "truncated": number in cut}
        placed.append((place, call))
        turns[call.conversation] += 1
    ledger, refusals = Ledger(_facts_of_log(calls, choice.model, engine), prompter), _Refusals()

    async def collect() -> list[Entry | Excerpt]:
        return [line async for line in ledger.lines(placed, refusals.add)]

    explanation.add(run_loop(collect()))
    refusals.report(explanation)
    explanation.repair_savings = run_loop(repair_savings(calls, explanation.entries, ledger.renderer))
    explanation.notes += doubts_about_counts(calls, explanation.entries)
    return explanation


def _facts_of_log(calls: Sequence[Call], model: Model | None, engine: str | None) -> CacheFacts:
    block_tokens = inferred_block_tokens(calls)
    config = model.config if model else {}
    has_window_keys = bool(config.get("sliding_window")) or "sliding_attention" in (config.get("layer_types") or ())
    return CacheFacts(
        block_tokens=block_tokens,
        block_inferred=block_tokens is not None,
        needs_checkpoints=bool(model and model.needs_checkpoints),
        engine=engine,
        may_have_windows=bool(model and model.is_gguf and model.shape.kind is Kind.WINDOW) or has_window_keys,
    )


def _reproduces_counts(prompter: Prompter, calls: Sequence[Call]) -> bool:
    """Tells whether the template gives exactly the server's prompt sizes, and so is the one that it used."""
    counted = [call for call in calls if call.reply.prompt_tokens or call.reply.cached_tokens]
    try:
        return all(len(prompter.tokens([c.request], [local_time(c)])[0]) == c.reply.prompt_tokens for c in counted)
    except UserError:
        return False


def _size_attachments(prompter: Prompter, calls: Sequence[Call]) -> None:
    """Learns the size of an image from the first counted request that ends in one."""
    for call in calls:
        contents = (message.get("content") for message in call.request.messages[-3:])
        parts = (part for content in contents if isinstance(content, list) for part in content)
        if call.reply.prompt_tokens and any("text" not in part for part in parts):
            with suppress(UserError):  # the ledger names a refused request
                prompter.size_attachments(call.request, call.reply.prompt_tokens)
            return
