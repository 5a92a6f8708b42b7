"""The two ways in which we come by a live server."""

from dataclasses import dataclass
from pathlib import Path

from prefixbench.engines.facts import Facts
from prefixbench.engines.setup import Setup


@dataclass(frozen=True)
class Launched:
    """A server that we started, so its model, settings and log are known."""

    setup: Setup
    log: Path

    @property
    def facts(self) -> Facts:
        return self.setup.facts

    @property
    def served_name(self) -> str:
        return self.setup.served_name


@dataclass(frozen=True)
class Attached:
    """A server that someone else started. Only its answers tell anything about it."""

    facts: Facts
    served_name: str


Origin = Launched | Attached
