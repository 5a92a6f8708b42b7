"""A report's sentences: its title, its notes, and the meanings of its names."""

import re
from collections.abc import Iterable

from prefixbench.analysis.arm_summary import ArmSummary, Status
from prefixbench.analysis.comparison import DRIFT_FACTOR
from prefixbench.analysis.tables import Run
from prefixbench.core.errors import several
from prefixbench.models import is_weightless
from prefixbench.report.case import Case, cases_of
from prefixbench.report.glossary import SETTINGS, TERMS, setting, short_key, what_it_does, what_workload_is
from prefixbench.report.phrases import capitalised, listed

_PERCENTAGE = re.compile(r"(?<![\d.])(\d+)%")
_DOUBT_ABOUT_TIMES = re.compile("times may be too long|For true times|by these times")  # last, where no times count
DEMO_NOTES = [
    "The demo does not stream: its TTFT, and so the wait, is the time to the whole reply.",
    "It runs each mode once with no cache reset, and its Hit% leaves out requests that came with no count.",
]


def run_title(run: Run) -> str:
    servers = dict.fromkeys(f"{s['model']} on {s['engine']}" for s in run.meta["servers"].values())
    return f"{run.meta['name']}: {', '.join(servers) or 'no server started'} ({run.meta['source']})"


def _workloads(case: Case) -> str:
    if not case.meta:
        return "the demo's file agent"
    return listed(what_workload_is(case.meta["arms"][arm.arm]["workload"]["kind"]) for arm in case.arms)


def topic(case: Case, is_named: bool) -> str:
    """Says what a case ran, and by what it is judged."""
    workloads = f"{case.name}: {_workloads(case)}" if is_named else capitalised(_workloads(case))
    return f"{workloads}. Judged by {case.measure.value}."


def terms(cases: list[Case]) -> dict[str, str]:
    arms = [arm for case in cases for arm in case.arms]
    found = {"Arm": TERMS["Arm"]}
    cases_by_workload: dict[str, list[str]] = {}
    for case in cases:
        cases_by_workload.setdefault(_workloads(case), []).append(case.name or "Workload")
    for workload, names in cases_by_workload.items():
        found[", ".join(names)] = workload
    for case in cases:
        for arm in case.arms:
            found.setdefault(arm.label, what_it_does(arm.strategy) + _own_options(case, arm))
    for key in dict.fromkeys(key for arm in arms for key in arm.point if key != "case"):
        found[short_key(key)] = SETTINGS.get(key, f"the config's {key}")
    return found


def _own_options(case: Case, arm: ArmSummary) -> str:
    """Gives the options that set an arm apart from those with the same strategy and another name."""
    if not case.meta:
        return ""
    arms = case.meta["arms"]
    alike = [other for other in case.arms if (other.strategy, other.point) == (arm.strategy, arm.point)]
    differing = []
    for key, value in arms[arm.arm]["options"].items():
        if key not in arm.label and any(arms[other.arm]["options"].get(key) != value for other in alike):
            differing.append(setting(key, value))
    return f", with {listed(differing)}" if differing else ""


def _merged(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Takes arms with a text each, and gives each text with its arms. Percentages that differ become a range."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for arm, text in pairs:
        alike.setdefault(_PERCENTAGE.sub("0%", text, count=1), []).append((arm, text))
    merged = {}
    for own in alike.values():
        arms, texts = zip(*own, strict=True)
        text = texts[0]
        if len(set(texts)) > 1:
            values = [int(_PERCENTAGE.findall(each)[0]) for each in texts]
            text = _PERCENTAGE.sub(f"{min(values)}% to {max(values)}%", text, count=1)
        merged[text] = listed(arms, most=2)
    return merged


def _trouble_notes(run: Run, rows: list[ArmSummary]) -> list[str]:
    again = "repeat the command that made this run, into the same folder"
    failures = _merged((row.arm, row.error) for row in rows if row.status is Status.FAILED and row.error)
    notes = [f"{arms} failed: {error}" for error, arms in failures.items()]
    damage = _merged((row.arm, row.error or "") for row in rows if row.status is Status.DAMAGED)
    notes += [f"There are no numbers for {arms}, as {error}: {again}." for error, arms in damage.items()]
    unfinished = sum(row.status is Status.INCOMPLETE for row in rows)
    if unfinished:
        notes.append(f"{several(unfinished, 'arm')} did not finish: to resume, {again}.")
    passes = zip(run.passes.arm, run.passes.warnings, strict=True)
    warnings = _merged((arm, warning) for arm, own in passes for warning in own)
    return notes + [f"{arms}: {warning}" for warning, arms in warnings.items()]


def _method_notes(run: Run, rows: list[ArmSummary]) -> list[str]:
    shows_times = any(case.has_real_times for case in cases_of(rows, run.meta))
    notes = []
    if run.meta["format"] == 1:
        notes.append(
            "This run was measured by older rules: each turn paid for the reply before it, which a live server holds. "
            "That counts against the strategies that only append. Run it again."
        )
    credit_tokens = sum(row.tokens.credit_tokens or 0 for row in rows)
    if credit_tokens:
        notes.append(
            "Some replies could not be left in the cache, as a live conversation would leave them. Uncached tokens and "
            f"waits are corrected for an estimated {credit_tokens:,} such tokens; TTFT and the ledger are as measured."
        )
    if any(row.is_ok and row.tokens.cached_tokens is None for row in rows):
        notes.append("Without cached counts, nothing shows whether the cache worked, or held the model's own replies.")
    if shows_times and any(map(_has_widened_interval, rows)):
        notes.append(
            "Some arms did not take turns with their baseline. The intervals of their waits are widened by a factor "
            f"of {DRIFT_FACTOR:g}, since the machine's speed may have drifted in between."
        )
    return notes


def _model_notes(run: Run) -> list[str]:
    notes = []
    mended = [arm["label"] for arm in run.meta["arms"].values() if arm["mends_agent"]]
    if mended:
        notes.append(
            f"{listed(mended)} stands for an agent that was mended: its edits to the history are undone. "
            "The other strategies start from what the agent really sent."
        )
    if any(is_weightless(server["model"] or "") for server in run.meta["servers"].values()):
        notes.append("The weightless model is an empty stand-in: its token counts hold, but not its times or answers.")
    return notes


def run_notes(run: Run, rows: list[ArmSummary]) -> list[str]:
    """Gives the notes, with the most urgent first."""
    notes = _trouble_notes(run, rows) + _model_notes(run) + _method_notes(run, rows)
    notes += run.meta["notes"]
    machines = set(run.passes.hardware.dropna())
    if len(machines) > 1:
        notes.append(
            f"Arms ran on unlike hardware, and are compared for time only on like: {'; '.join(sorted(machines))}."
        )
    if any(entry.approximate for entries in run.entries.values() for entry in entries):
        notes.append(
            "The ledger's parts are approximate, as the server's tokens are not at hand; its totals are exact."
        )
    if (run.passes.cold == "unverified").any():
        notes.append("With no cache hits to see, nothing proves that each arm began cold (cold: unverified).")
    scripted = sorted({part for row in rows for part in row.scripted})
    if scripted:
        notes.append(f"Scripted, not from a model: {', '.join(scripted)}. The requests that they cause are real.")
    for server in run.meta["servers"].values():
        if server["device"] == "cpu" and not server["rankable"] and run.meta["source"] == "measured":
            notes.append(f"{server['engine']} ran on its CPU fallback: do not rank engines by these times.")
        notes += server["notes"]
    if (run.folder / "superseded").exists():
        notes.append("Arms that were interrupted or failed were run again; their earlier lines are in superseded/.")
    if not any(case.has_real_times for case in cases_of(rows, run.meta)):
        notes.sort(key=lambda note: bool(_DOUBT_ABOUT_TIMES.search(note)))
    return list(dict.fromkeys(notes))


def _has_widened_interval(row: ArmSummary) -> bool:
    wait = row.comparison.wait
    return row.comparison.timed_apart and wait is not None and wait.interval is not None
