"""The sentences that open a report: what to use, and what could not be judged."""

from dataclasses import dataclass

from prefixbench.analysis.verdict import BETTER, COMPARED, WORSE, Verdict
from prefixbench.core.errors import several
from prefixbench.core.messages import Json
from prefixbench.models import is_weightless

CLOSE_RATIO = 1.1  # of arms this near the fastest, the one that keeps most facts is recommended
MOST_ADVISED_RATIO = 0.98  # a smaller gain is not worth a change
WHOLE_TEXT_PCT = 99.5
MOST_NAMES = 3


@dataclass(frozen=True)
class Measure:
    mean: str  # these three are fields of an arm's summary
    ratio: str
    verdict: str
    amount: str  # these two are phrases around a number
    multiple: str


TIME = Measure("wait_s", "wait_s_ratio", "time_verdict", "waits {:.3g} s", "waits {} as long")
TOKENS = Measure(
    "uncached_per_conversation", "uncached_ratio", "token_verdict", "prefills {:,.0f} tokens", "prefills {} as much"
)


def advice(rows: list[Json], servers: dict[str, Json]) -> list[str]:
    """Gives a paragraph for each case. `servers` describes the server of each arm that had one."""
    cases: dict[str | None, list[Json]] = {}
    for row in rows:
        cases.setdefault(row.get("case"), []).append(row)
    paragraphs = []
    for case, own in cases.items():
        opening = f"{case}: " if case and len(cases) > 1 else ""
        paragraphs.append(opening + " ".join(_Case(own, servers).sentences()))
    return paragraphs


class _Case:
    def __init__(self, rows: list[Json], servers: dict[str, Json]) -> None:
        self.rows = rows
        self.by_name = {row["arm"]: row for row in rows}
        self.finished = [row for row in rows if row["status"] == "ok"]
        self.rivals = [row for row in rows if row["verdict"] != Verdict.BASELINE]
        self.servers = [servers[row["arm"]] for row in self.finished if row["arm"] in servers]

    def sentences(self) -> list[str]:
        if not self.finished:
            return ["No arm finished without failures."]
        measure = self._measure()
        sentences = [self._cache_warning(), self._finding(measure)]
        if measure is TIME:
            sentences.append(self._token_finding())
        return [sentence for sentence in (*sentences, *self._left_out(measure)) if sentence]

    def _measure(self) -> Measure:
        """Time decides, unless it says nothing of a real model, or cannot be compared where tokens can."""
        if all(row[TOKENS.mean] is None for row in self.finished):
            return TIME
        if all(row[TIME.mean] is None for row in self.finished):
            return TOKENS
        is_measured = self.rows[0]["source"] == "measured"
        if is_measured and any(is_weightless(server["model"]) for server in self.servers):
            return TOKENS
        return TOKENS if self._judged(TOKENS) and not self._judged(TIME) else TIME

    def _judged(self, measure: Measure, verdicts: tuple[Verdict, ...] = COMPARED) -> list[Json]:
        return [row for row in self.rivals if row[measure.verdict] in verdicts]

    def _cache_warning(self) -> str:
        if self.servers and all(server.get("caching") is False or _never_hits(server) for server in self.servers):
            return "Prefix caching is off on this server, so every prompt is computed in full: turn it on first."
        if self.servers and all(row["cached_tokens"] is None for row in self.finished):
            return "The server reports no cached tokens, so it is not known whether its cache works."
        return ""

    def _finding(self, measure: Measure) -> str:
        if not self.rivals:
            row = self.finished[0]
            if len(self.rows) > 1 or row[measure.mean] is None:
                return "No two arms did the same work, so none are compared."
            amount = measure.amount.format(row[measure.mean])
            return f"{row['arm']} {amount} per conversation, with no other arm to compare."
        judged = [row for row in self._judged(measure) if row["verdict"] != Verdict.NEVER_ACTED]
        better = [row for row in self._judged(measure, BETTER) if row[measure.ratio] <= MOST_ADVISED_RATIO]
        if better:
            return self._recommendation(better, measure)
        worse = self._judged(measure, WORSE)
        if worse:
            worst = max(worse, key=lambda row: row[measure.ratio])
            return f"Keep {self._name(self._base(worst), worst)}: {self._multiple(worst, measure)}."
        if not judged:
            return ""
        what = "waiting time" if measure is TIME else "uncached tokens"
        if any(row[measure.verdict] in BETTER for row in judged):
            return f"No arm saves more than {1 - MOST_ADVISED_RATIO:.0%} of the {what}."
        return f"No clear difference in {what} was found for {self._names(judged)}."

    def _recommendation(self, better: list[Json], measure: Measure) -> str:
        least_ratio = min(row[measure.ratio] for row in better)
        close = [row for row in better if row[measure.ratio] <= CLOSE_RATIO * least_ratio]
        best = max(close, key=lambda row: (row.get("facts_in_prompt_least_pct") or 0, -row[measure.ratio]))
        base = self._base(best)
        amount = measure.amount.format(best[measure.mean])
        gain = f"{amount} per conversation, {1 - best[measure.ratio]:.0%} less than {self._name(base, best)}"
        sentence = f"Use {self._name(best, base)}:{self._where(best)} it {gain}{_price(best, base)}."
        worse = self._judged(measure, WORSE)
        if worse:
            sentence += f" Worst of all, {self._multiple(max(worse, key=lambda row: row[measure.ratio]), measure)}."
        return sentence

    def _token_finding(self) -> str:
        """Names the largest change in tokens that the times were too noisy to show."""
        unseen = [row for row in self._judged(TOKENS, (*BETTER, *WORSE)) if row[TIME.verdict] not in (*BETTER, *WORSE)]
        if not unseen:
            return ""
        largest = max(unseen, key=lambda row: abs(row[TOKENS.ratio] - 1))
        return f"By token count, {self._multiple(largest, TOKENS)}."

    def _left_out(self, measure: Measure) -> list[str]:
        """No arm may pass for harmless because it was not compared."""
        by_reason: dict[Verdict, list[Json]] = {}
        for row in self.rivals:
            reason = row["verdict"] if row["verdict"] == Verdict.NEVER_ACTED else row[measure.verdict]
            if reason not in COMPARED:
                by_reason.setdefault(reason, []).append(row)
        sentences = []
        for reason, rows in by_reason.items():
            if reason == Verdict.NEVER_ACTED:
                sentences.append(f"{self._names(rows)} never acted on this workload, so this run does not test that.")
            elif reason == Verdict.TOO_FEW:
                unit = rows[0].get("unit", "run")
                sentences.append(f"There are too few {unit}s to compare {self._names(rows)}: at least 3 are needed.")
            else:
                sentences.append(f"Not compared: {self._names(rows)} ({reason}).")
        return sentences

    def _base(self, row: Json) -> Json:
        return self.by_name[row["baseline"]]

    def _name(self, row: Json, other: Json) -> str:
        """Names an arm by what sets it apart from the other: its strategy, or else its settings."""
        return str(row["label"]) if row["label"] != other["label"] else _settings(row)

    def _names(self, rows: list[Json]) -> str:
        names = list(dict.fromkeys(self._name(row, self._base(row)) or row["arm"] for row in rows))
        if len(names) > MOST_NAMES:
            return several(len(rows), "arm")
        return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"

    def _where(self, row: Json) -> str:
        return f" at {_settings(row)}" if _settings(row) and row["label"] != self._base(row)["label"] else ""

    def _multiple(self, row: Json, measure: Measure) -> str:
        ratio = row[measure.ratio]
        factor = f"{ratio:.1f} times" if ratio >= 2 else f"{ratio:.2f} times"
        return f"{self._name(row, self._base(row))}{self._where(row)} {measure.multiple.format(factor)}"


def _settings(row: Json) -> str:
    return str(row["group"]).removeprefix(row.get("case") or "").strip()


def _never_hits(server: Json) -> bool:
    return bool(server.get("reports_cached")) and server.get("hits") is False


def _price(row: Json, base: Json) -> str:
    """Says what the gain costs in facts and text, and in the server's work."""
    kept = []
    if row["facts"] and row["facts_in_prompt"] < row["facts"]:
        least = "at least " if row["facts_in_prompt_pct"] is None else ""
        kept.append(f"{least}{row['facts_in_prompt']:,} of {several(row['facts'], 'fact')}")
    if row["text_kept_pct"] is not None and row["text_kept_pct"] < WHOLE_TEXT_PCT:
        kept.append(f"{row['text_kept_pct']:.0f}% of the text")
    words = ""
    if kept:
        words = f"; its prompt keeps {' and '.join(kept)}"
    elif row["text_kept_pct"] is not None:
        words = ", and forgets nothing"
    work, base_work = row["uncached_tokens"], base["uncached_tokens"]
    if work and base_work and work > 1.1 * base_work:
        words += f"; the server prefills {work / base_work - 1:.0%} more"
    return words
