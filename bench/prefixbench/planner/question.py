"""Turns a log or a config into the settings and the conversations that a plan starts from."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from prefixbench.config.load import LoadConfig
from prefixbench.config.server import ServerConfig
from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import UserError
from prefixbench.core.event_loop import VirtualLoop, run_loop
from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.core.room import require_room
from prefixbench.engines.setup import Setup
from prefixbench.models.prompter import Prompter
from prefixbench.planner.agents import Agents
from prefixbench.planner.candidate import CONVERSATIONS_EACH, MOST_SIMULATED
from prefixbench.runner.experiment import Arm, Experiment, shipped_configs
from prefixbench.runner.limits import check_sizes
from prefixbench.runner.loop import rehearse
from prefixbench.runner.prediction import DEFAULT_DEVICE
from prefixbench.workloads import Agent, Command, Logged, Workload
from prefixbench.workloads.base import Note
from prefixbench.workloads.copies import filled
from prefixbench.workloads.logged import USABLE_SHARE

CONVERSATIONS = CONVERSATIONS_EACH * MOST_SIMULATED
CONTEXT_STEP_TOKENS = 512
UNKNOWN_CONTEXT_TOKENS = 1 << 20
Source = str | Path | Json
Load = Callable[[Json], Experiment]  # reads the user's config, with some dotted keys set


def config_of(source: Source) -> str | Json:
    """Gives a config as it is, and for a log a config that replays it."""
    if isinstance(source, dict):
        return source
    if _is_config(source):
        return str(source)
    return {"workload": {"path": str(source)}, "strategies": ["as_recorded"]}


def first_arm(load: Load, note: Note) -> Arm:
    device = load({}).arms[0].server.device
    # The device decides whether a config's `on_accelerator` values apply.
    arm, *others = load({"server.device": device or DEFAULT_DEVICE}).arms
    if others:
        note(f"The plan is for the config's first arm, {arm.name}.")
    if arm.server.url:
        raise UserError("plan takes no url: name the engine and the model.")
    if not arm.server.model:
        raise UserError("plan needs to know the model: give --model.")
    if not arm.server.caching:
        raise UserError("With server.caching off there is no reuse to plan for: remove it.")
    if isinstance(arm.workload, Agent | Command):
        raise UserError("A live agent has no script to plan for: record it, and give plan the log.")
    return replace(arm, server=arm.server.model_copy(update={"cache_tokens": None, "port": None, "device": device}))


def _is_config(source: str | Path) -> bool:
    path = Path(source).expanduser()
    return path.suffix.lower() in (".yaml", ".yml") or (not path.exists() and str(source) in shipped_configs())


def agents_of(arm: Arm, setup_of: Callable[[ServerConfig], Setup], note: Note) -> tuple[Agents, int]:
    """Gives enough conversations for the largest contest, and the context that they need."""
    setup = setup_of(arm.server)
    prompter = setup.prompter
    if prompter is None:
        raise UserError(f"{arm.server.model} has no tokenizer and chat template to count with: name another model.")
    conversations = _conversations(arm.workload, note)
    limit_tokens = setup.context if arm.server.context else setup.model.context_tokens or UNKNOWN_CONTEXT_TOKENS
    sample = conversations[:CONVERSATIONS]
    needed_tokens = _longest_tokens(arm, [*conversations, *filled(sample, CONVERSATIONS)[-1:]], limit_tokens, prompter)
    wanted_tokens = math.ceil(needed_tokens / USABLE_SHARE / CONTEXT_STEP_TOKENS) * CONTEXT_STEP_TOKENS
    context = arm.server.context or min(wanted_tokens, limit_tokens)
    if isinstance(arm.workload, Logged) and wanted_tokens > context:

        async def count(request: Request) -> int:
            return prompter.count(request)

        sample = run_loop(arm.workload.fitted(sample, context, count, note), VirtualLoop)
    else:
        require_room(arm.name, needed_tokens, context)
    if isinstance(arm.workload, Logged) and len(conversations) > CONVERSATIONS:
        note(f"The first {CONVERSATIONS} of the log's {len(conversations):,} conversations stand for all.")
    return Agents(arm, filled(sample, CONVERSATIONS), len(sample), prompter, context), context


def _conversations(workload: Workload, note: Note) -> list[Conversation]:
    key, value = ("fill_to", None) if isinstance(workload, Logged) else ("conversations", CONVERSATIONS)
    workload = workload.model_copy(update={key: value})
    check_sizes([workload], repeats=1)
    return workload.build(note)


def _longest_tokens(arm: Arm, conversations: list[Conversation], context: int, prompter: Prompter) -> int:
    overlapping = replace(arm, load=LoadConfig(concurrency=2))  # so that replies have their whole length
    rehearsal = run_loop(rehearse(overlapping, 0, conversations, context), VirtualLoop)
    return max(prompter.count(request) + request.max_tokens for request in rehearsal.longest)
