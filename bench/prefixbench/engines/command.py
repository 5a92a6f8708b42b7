"""A server's command line."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
