"""Conversation scripts. A workload is a config section with a `build()` method."""

from typing import Annotated

from pydantic import Field

from prefixbench.workloads.agent import Agent
from prefixbench.workloads.command import Command
from prefixbench.workloads.logged import Logged
from prefixbench.workloads.react import React
from prefixbench.workloads.recall import Recall
from prefixbench.workloads.tasks import Tasks

Workload = Annotated[React | Tasks | Recall | Logged | Agent | Command, Field(discriminator="kind")]

__all__ = ["Agent", "Command", "Logged", "React", "Recall", "Tasks", "Workload"]
