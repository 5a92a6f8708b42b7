"""`prefixbench.plan`: how many agents a card holds, from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefixbench.core.messages import Json
from prefixbench.planner.advice import make_plan
from prefixbench.planner.question import Source, config_of
from prefixbench.planner.result import Plan
from prefixbench.runner.experiment import Experiment, load_experiment


def plan(
    source: Source,
    memory_gb: float,
    overrides: Mapping[str, Any] | None = None,
    agents: int | None = None,
    host_memory_gb: float | None = None,
    fit: str | Path | None = None,
    out: str | Path | None = None,
) -> Plan:
    """Plans for a log or a config. `overrides` has dotted keys, such as `server.model`. Only `out` gets files."""

    def load(keys: Json) -> Experiment:
        return load_experiment(config_of(source), {**keys, **(overrides or {})})

    found = make_plan(load, memory_gb, agents, host_memory_gb, Path(fit) if fit else None)
    if out:
        from prefixbench.report.plan_files import write_plan

        write_plan(found, Path(out))
    return found
