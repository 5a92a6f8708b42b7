"""Models of the servers' prefix caches, one file for each. docs/models.md gives their rules."""

from prefixbench.simulator.caches.base import CacheModel, Match, Served
from prefixbench.simulator.caches.blocks import Blocks
from prefixbench.simulator.caches.offload import Offloaded
from prefixbench.simulator.caches.radix import Radix
from prefixbench.simulator.caches.slots import Slots

__all__ = ["Blocks", "CacheModel", "Match", "Offloaded", "Radix", "Served", "Slots"]
