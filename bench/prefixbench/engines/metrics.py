"""A server's Prometheus page."""

import math
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families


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
