"""Conversation scripts. A workload is a config section with a `build()` method."""

from typing import Annotated

from pydantic import Field

from prefixbench.workloads.react import React
from prefixbench.workloads.recall import Recall
from prefixbench.workloads.tasks import Tasks

Workload = Annotated[React | Tasks | Recall, Field(discriminator="kind")]

__all__ = ["React", "Recall", "Tasks", "Workload"]
