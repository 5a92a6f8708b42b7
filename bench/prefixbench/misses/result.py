"""What `explain` returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

import msgspec

from prefixbench.core.causes import Cause
from prefixbench.core.messages import Json
from prefixbench.misses.findings import Finding, counted, findings, totals
from prefixbench.results.ledger_lines import Entry, Excerpt

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Frames:
    requests: "pd.DataFrame"
    ledger: "pd.DataFrame"
    findings: "pd.DataFrame"


@dataclass
class Explanation:
    entries: list[Entry] = field(default_factory=list)
    excerpts: dict[tuple[str, int, int], Excerpt] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # the notes that rule out an all-clear
    is_log: bool = False
    repair_savings: Mapping[Cause, int] | None = None  # in tokens; it is worked out for logs only

    def add(self, lines: Iterable[Entry | Excerpt]) -> None:
        for line in lines:
            if isinstance(line, Entry):
                self.entries.append(line)
            else:
                self.excerpts[line.arm, line.repeat, line.number] = line

    def add_gap(self, sentence: str) -> None:
        self.gaps.append(sentence)
        self.notes.append(sentence)

    @property
    def _judged(self) -> list[Entry]:
        """A log's side requests are the agent's own, and count. A run's are background traffic."""
        return self.entries if self.is_log else counted(self.entries)

    @property
    def requests(self) -> list[Json]:
        """A dict for each request, in the order of sending."""
        rows = []
        for entry in self.entries:
            excerpt = self.excerpts.get((entry.arm, entry.repeat, entry.number))
            texts = {"before": excerpt and excerpt.before, "after": excerpt and excerpt.after}
            rows.append(_plain(msgspec.structs.asdict(entry)) | texts)
        return rows

    @property
    def ledger(self) -> list[Json]:
        """The totals of each arm. A log is one arm."""
        arms: dict[str, list[Entry]] = {}
        for entry in self._judged:
            arms.setdefault(entry.arm, []).append(entry)
        rows = []
        for arm, entries in arms.items():
            conversations = {entry.conversation for entry in entries if entry.kind != "side"}
            sides = sum(entry.kind == "side" for entry in entries)
            rows.append({"arm": arm, "conversations": len(conversations), "side_requests": sides, **totals(entries)})
        return rows

    @property
    def findings(self) -> list[Finding]:
        return findings(self._judged, self.excerpts, self.repair_savings)

    def frames(self) -> Frames:
        """Returns the three tables as pandas frames."""
        import pandas as pd

        rows = [_plain(dict(finding)) for finding in self.findings]
        return Frames(
            pd.DataFrame(self.requests).convert_dtypes(),
            pd.DataFrame(self.ledger).convert_dtypes(),
            pd.DataFrame(rows, columns=list(Finding.__annotations__)).convert_dtypes(),
        )

    def failures(self, least_reuse_pct: float) -> list[str]:
        """Says why this does not show that much reuse in every arm. The list is empty if it does."""
        shares = {row["arm"]: row["reuse_pct"] for row in self.ledger if row["reuse_pct"] is not None}
        low = [f"{arm} {share:.1f}%" for arm, share in shares.items() if share < least_reuse_pct]
        failures = [f"Reuse is under {least_reuse_pct:g}%: {', '.join(low)}."] if low else []
        unjudged = [row["arm"] for row in self.ledger if row["reuse_pct"] is None]
        if unjudged or not self.ledger:
            failures.append(
                f"Nothing was sent twice in {', '.join(unjudged) or 'any arm'}, so there is no reuse to judge."
            )
        if self.gaps:
            failures += ["The gate cannot pass on part of the evidence.", *self.gaps[:3]]
        return failures


def _plain(row: dict[str, Any]) -> Json:
    return {key: value.value if isinstance(value, Enum) else value for key, value in row.items()}
