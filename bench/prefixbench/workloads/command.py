"""The user's own agent as the workload: a command that is run for each task, through the proxy."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from prefixbench.config.base import Settings
from prefixbench.core.console import say
from prefixbench.core.conversations import AgentTask, Conversation
from prefixbench.core.errors import UserError
from prefixbench.workloads.base import BaseWorkload, Note

MOST_CHARS = 32_000  # Linux allows 128 KiB for one argument or variable
# A user's text and commands may be private or hold keys, so they stay out of run.json.
Text = Annotated[str, Field(min_length=1, max_length=MOST_CHARS, exclude=True)]
OptionalText = Annotated[str | None, Field(max_length=MOST_CHARS, exclude=True)]


class Task(Settings):
    name: str = Field(min_length=1)
    prompt: Text
    """What the agent is asked. Its command finds this in $PREFIXBENCH_TASK."""
    check: Text
    """A shell command that is run in the folder afterwards. The task is solved if it exits with 0."""
    folder: str | None = None
    """The agent works in a fresh copy of this folder. By default, it gets an empty one."""
    setup: OptionalText = None
    """A shell command that prepares the copy, before the agent starts."""
    command: OptionalText = None
    """In place of the workload's command."""
    time_limit_s: PositiveFloat | None = None
    """In place of the workload's limit."""


class Command(BaseWorkload):
    kind: Literal["command"] = "command"
    command: OptionalText = None
    """The shell command that starts the agent. It runs on this machine, with your rights."""
    time_limit_s: PositiveFloat = 600.0
    """After this, the agent is stopped, and its task counts as not solved."""
    tasks: Annotated[tuple[Task, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        names = [task.name for task in self.tasks]
        for task in self.tasks:
            if names.count(task.name) > 1:
                raise ValueError(f"two tasks are called '{task.name}': rename one.")
            if not (task.command or self.command):
                raise ValueError(f"the task '{task.name}' has no command: set workload.command.")
        return self

    def build(self, note: Note = say) -> list[Conversation]:
        note("The agent's commands run on this machine, with your rights and no sandbox.")
        conversations = []
        for task in self.tasks:
            folder = Path(task.folder).expanduser().absolute() if task.folder else None
            if folder and not folder.is_dir():
                raise UserError(f"The folder {task.folder} of the task '{task.name}' does not exist.")
            agent_task = AgentTask(
                prompt=task.prompt,
                command=task.command or self.command or "",
                check=task.check,
                setup=task.setup,
                folder=str(folder) if folder else None,
                time_limit_s=task.time_limit_s or self.time_limit_s,
            )
            conversations.append(Conversation(task.name, (), (), (), task=agent_task))
        return conversations
