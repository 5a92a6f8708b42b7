"""A server's Prometheus page."""

import math
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from prefixbench.engines.facts import Facts


@dataclass(frozen=True)
class Sample:
    name: str
    labels: dict[str, str]
    value: float


def parse(page: object) -> list[Sample]:
    """Empty when the server has no such page."""
    try:
        families = list(text_string_to_metric_families(page)) if isinstance(page, str) else []
    except ValueError:
        return []
    samples = (sample for family in families for sample in family.samples)
    return [Sample(s.name, s.labels, s.value) for s in samples if math.isfinite(s.value)]


def total(samples: list[Sample], name: str) -> float | None:
    """The sum over all labels."""
    values = [sample.value for sample in samples if sample.name == name]
    return sum(values) if values else None


def read_counters(samples: list[Sample], facts: Facts) -> dict[str, float | None]:
    """Gives the engine's counters and gauges under their common names."""
    values = {common: total(samples, series) for common, series in {**facts.counters, **facts.gauges}.items()}
    if samples and facts.omits_zero_series:
        return {name: value or 0.0 for name, value in values.items()}
    return values
