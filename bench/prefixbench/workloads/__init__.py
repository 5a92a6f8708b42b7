"""Conversation scripts. A workload is a config section with a `build()` method."""

from prefixbench.workloads.react import React

Workload = React

__all__ = ["React", "Workload"]
