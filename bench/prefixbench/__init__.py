"""Measures how agent context strategies use the prefix cache of an LLM server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefixbench.analysis.tables import Run, load
    from prefixbench.api.checks import check
    from prefixbench.api.plans import plan
    from prefixbench.api.runs import run, simulate
    from prefixbench.core.errors import RunError, UserError
    from prefixbench.core.requests import Reply, Request
    from prefixbench.misses.explanation import Explanation, explain
    from prefixbench.report.figures import figures
    from prefixbench.simulator.traces import capacity_curve
    from prefixbench.strategies import Host, Strategy, make_strategy

# Imported on first use, so that `--help` does not wait for pandas.
_HOMES = {
    "Host": "strategies",
    "Reply": "core.requests",
    "Request": "core.requests",
    "Run": "analysis.tables",
    "RunError": "core.errors",
    "Strategy": "strategies",
    "UserError": "core.errors",
    "load": "analysis.tables",
    "make_strategy": "strategies",
    "check": "api.checks",
    "plan": "api.plans",
    "run": "api.runs",
    "simulate": "api.runs",
    "explain": "misses.explanation",
    "Explanation": "misses.explanation",
    "capacity_curve": "simulator.traces",
    "figures": "report.figures",
}
__all__ = [
    "Explanation",
    "Host",
    "Reply",
    "Request",
    "Run",
    "RunError",
    "Strategy",
    "UserError",
    "capacity_curve",
    "check",
    "explain",
    "figures",
    "load",
    "make_strategy",
    "plan",
    "run",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"prefixbench.{_HOMES[name]}"), name)
