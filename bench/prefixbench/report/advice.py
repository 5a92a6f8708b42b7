"""The sentences that open a report: what to use, and what could not be judged."""

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import BETTER, COMPARED, WORSE, Verdict
from prefixbench.core.errors import several
from prefixbench.models import is_weightless
from prefixbench.report.measure import Measure
from prefixbench.results.meta import ServerDescription

CLOSE_RATIO = 1.1  # of arms this near the fastest, the one that keeps most facts is recommended
MOST_ADVISED_RATIO = 0.98  # a smaller gain is not worth a change
WHOLE_TEXT_PCT = 99.5
MOST_NAMES = 3


TIME, TOKENS = Measure.TIME, Measure.TOKENS
AMOUNT = {TIME: "waits {:.3g} s", TOKENS: "prefills {:,.0f} tokens"}
MULTIPLE = {TIME: "waits {} as long", TOKENS: "prefills {} as much"}


def advice(rows: list[ArmSummary], servers: dict[str, ServerDescription]) -> list[str]:
    """Gives a paragraph for each case. `servers` describes the server of each arm that had one."""
    cases: dict[str | None, list[ArmSummary]] = {}
    for row in rows:
        cases.setdefault(row.case, []).append(row)
    paragraphs = []
    for case, own in cases.items():
        opening = f"{case}: " if case and len(cases) > 1 else ""
        paragraphs.append(opening + " ".join(_Case(own, servers).sentences()))
    return paragraphs


class _Case:
    def __init__(self, rows: list[ArmSummary], servers: dict[str, ServerDescription]) -> None:
        self.rows = rows
        self.by_name = {row.arm: row for row in rows}
        self.finished = [row for row in rows if row.is_ok]
        self.rivals = [row for row in rows if row.comparison.verdict != Verdict.BASELINE]
        self.servers = [servers[row.arm] for row in self.finished if row.arm in servers]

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
        if all(TOKENS.mean(row) is None for row in self.finished):
            return TIME
        if all(TIME.mean(row) is None for row in self.finished):
            return TOKENS
        is_measured = self.rows[0].source == "measured"
        if is_measured and any(is_weightless(server["model"] or "") for server in self.servers):
            return TOKENS
        return TOKENS if self._judged(TOKENS) and not self._judged(TIME) else TIME

    def _judged(self, measure: Measure, verdicts: tuple[Verdict, ...] = COMPARED) -> list[ArmSummary]:
        return [row for row in self.rivals if measure.verdict(row) in verdicts]

    def _cache_warning(self) -> str:
        if self.servers and all(server.get("caching") is False or _never_hits(server) for server in self.servers):
            return "Prefix caching is off on this server, so every prompt is computed in full: turn it on first."
        if self.servers and all(row.tokens.cached_tokens is None for row in self.finished):
            return "The server reports no cached tokens, so it is not known whether its cache works."
        return ""

    def _finding(self, measure: Measure) -> str:
        if not self.rivals:
            row = self.finished[0]
            if len(self.rows) > 1 or measure.mean(row) is None:
                return "No two arms did the same work, so none are compared."
            amount = AMOUNT[measure].format(measure.mean(row))
            return f"{row.arm} {amount} per conversation, with no other arm to compare."
        judged = [row for row in self._judged(measure) if row.comparison.verdict != Verdict.NEVER_ACTED]
        better = [row for row in self._judged(measure, BETTER) if measure.ratio(row) <= MOST_ADVISED_RATIO]
        if better:
            return self._recommendation(better, measure)
        worse = self._judged(measure, WORSE)
        if worse:
            worst = max(worse, key=lambda row: measure.ratio(row))
            return f"Keep {self._name(self._base(worst), worst)}: {self._multiple(worst, measure)}."
        if not judged:
            return ""
        what = "waiting time" if measure is TIME else "uncached tokens"
        if any(measure.verdict(row) in BETTER for row in judged):
            return f"No arm saves more than {1 - MOST_ADVISED_RATIO:.0%} of the {what}."
        return f"No clear difference in {what} was found for {self._names(judged)}."

    def _recommendation(self, better: list[ArmSummary], measure: Measure) -> str:
        least_ratio = min(measure.ratio(row) for row in better)
        close = [row for row in better if measure.ratio(row) <= CLOSE_RATIO * least_ratio]
        best = max(close, key=lambda row: (row.retention.facts_in_prompt_least_pct or 0, -measure.ratio(row)))
        base = self._base(best)
        amount = AMOUNT[measure].format(measure.mean(best))
        gain = f"{amount} per conversation, {1 - measure.ratio(best):.0%} less than {self._name(base, best)}"
        sentence = f"Use {self._name(best, base)}:{self._where(best)} it {gain}{_price(best, base)}."
        worse = self._judged(measure, WORSE)
        if worse:
            sentence += f" Worst of all, {self._multiple(max(worse, key=lambda row: measure.ratio(row)), measure)}."
        return sentence

    def _token_finding(self) -> str:
        """Names the largest change in tokens that the times were too noisy to show."""
        unseen = [row for row in self._judged(TOKENS, (*BETTER, *WORSE)) if TIME.verdict(row) not in (*BETTER, *WORSE)]
        if not unseen:
            return ""
        largest = max(unseen, key=lambda row: abs(TOKENS.ratio(row) - 1))
        return f"By token count, {self._multiple(largest, TOKENS)}."

    def _left_out(self, measure: Measure) -> list[str]:
        """No arm may pass for harmless because it was not compared."""
        by_reason: dict[Verdict, list[ArmSummary]] = {}
        for row in self.rivals:
            reason = row.comparison.verdict if row.comparison.verdict == Verdict.NEVER_ACTED else measure.verdict(row)
            if reason not in COMPARED:
                by_reason.setdefault(reason, []).append(row)
        sentences = []
        for reason, rows in by_reason.items():
            if reason == Verdict.NEVER_ACTED:
                sentences.append(f"{self._names(rows)} never acted on this workload, so this run does not test that.")
            elif reason == Verdict.TOO_FEW:
                unit = rows[0].comparison.unit
                sentences.append(f"There are too few {unit}s to compare {self._names(rows)}: at least 3 are needed.")
            else:
                sentences.append(f"Not compared: {self._names(rows)} ({reason}).")
        return sentences

    def _base(self, row: ArmSummary) -> ArmSummary:
        return self.by_name[row.baseline]

    def _name(self, row: ArmSummary, other: ArmSummary) -> str:
        """Names an arm by what sets it apart from the other: its strategy, or else its settings."""
        return row.label if row.label != other.label else _settings(row)

    def _names(self, rows: list[ArmSummary]) -> str:
        names = list(dict.fromkeys(self._name(row, self._base(row)) or row.arm for row in rows))
        if len(names) > MOST_NAMES:
            return several(len(rows), "arm")
        return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"

    def _where(self, row: ArmSummary) -> str:
        return f" at {_settings(row)}" if _settings(row) and row.label != self._base(row).label else ""

    def _multiple(self, row: ArmSummary, measure: Measure) -> str:
        ratio = measure.ratio(row)
        factor = f"{ratio:.1f} times" if ratio >= 2 else f"{ratio:.2f} times"
        return f"{self._name(row, self._base(row))}{self._where(row)} {MULTIPLE[measure].format(factor)}"


def _settings(row: ArmSummary) -> str:
    return row.group.removeprefix(row.case or "").strip()


def _never_hits(server: ServerDescription) -> bool:
    return bool(server.get("reports_cached")) and server.get("hits") is False


def _price(row: ArmSummary, base: ArmSummary) -> str:
    """Says what the gain costs in facts and text, and in the server's work."""
    kept = []
    if (row.retention.facts_in_prompt or 0) < row.retention.facts:
        least = "at least " if row.retention.facts_in_prompt_pct is None else ""
        kept.append(f"{least}{row.retention.facts_in_prompt:,} of {several(row.retention.facts, 'fact')}")
    if row.retention.text_kept_pct is not None and row.retention.text_kept_pct < WHOLE_TEXT_PCT:
        kept.append(f"{row.retention.text_kept_pct:.0f}% of the text")
    words = ""
    if kept:
        words = f"; its prompt keeps {' and '.join(kept)}"
    elif row.retention.text_kept_pct is not None:
        words = ", and forgets nothing"
    work, base_work = row.tokens.uncached_tokens, base.tokens.uncached_tokens
    if work and base_work and work > 1.1 * base_work:
        words += f"; the server prefills {work / base_work - 1:.0%} more"
    return words
