"""Models of the servers' prefix caches, one file for each. docs/models.md gives their rules."""

from prefixbench.caches.base import CacheModel, Match
from prefixbench.caches.blocks import Blocks
from prefixbench.caches.offload import Offloaded
from prefixbench.caches.radix import Radix
from prefixbench.caches.slots import Slots

__all__ = ["Blocks", "CacheModel", "Match", "Offloaded", "Radix", "Slots"]
