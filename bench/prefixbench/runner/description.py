"""Describes an experiment for run.json, and tells whether a folder holds the same one."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from prefixbench.core.conversations import Conversation
from prefixbench.core.messages import Json
from prefixbench.results.prompts import packed
from prefixbench.results.redaction import portable
from prefixbench.runner.experiment import Arm, Experiment
from prefixbench.runner.preparation import Servers
from prefixbench.workloads import Workload

# A run may be resumed with other values of these.
NOT_IDENTITY = {"timeout_s", "port", "api_key_env"}


def run_meta(experiment: Experiment, servers: Servers, digests: dict[Workload, str], is_simulated: bool) -> Json:
    server_of = {arm.name: name for name, (_, arms) in servers.items() for arm in arms}
    arms = {
        arm.name: {
            "strategy": arm.strategy.name,
            "label": arm.strategy.label,
            "options": portable({key: value for _, options in arm.strategy.parts for key, value in options.items()}),
            "server": server_of[arm.name],
            "point": portable(arm.point),
            "workload": portable(arm.workload.model_dump()),
            "script": digests[arm.workload],
            "private": arm.workload.private,
            "fresh_repeats": arm.workload.is_fresh_each_repeat,
            "is_control": arm.strategy.build().is_control,
            "mends_agent": arm.workload.kind == "log" and arm.strategy.build().mends_agent,
            "load": arm.load.model_dump() | {"competing": arm.load.competing, "overlapping": arm.load.overlapping},
        }
        for arm in experiment.arms
    }
    config = portable(experiment.config.model_dump(mode="json"))
    source = "simulated" if is_simulated else "measured"
    return {"name": experiment.name, "source": source, "config": config, "arms": arms}


def arm_identity(arm: Arm) -> object:
    options = [options for _, options in arm.strategy.parts]
    settings = arm.server.model_dump(exclude=NOT_IDENTITY), arm.workload.model_dump(), arm.load.model_dump()
    return arm.name, arm.strategy.name, options, settings, arm.scripted_summary_tokens, arm.ask_facts


def digest(conversations: Sequence[Conversation]) -> str:
    hasher = hashlib.sha256()
    for conversation in conversations:
        hasher.update(msgspec.json.encode(replace(conversation, turns=())))
        previous = None
        for turn in conversation.turns:
            if turn.recorded:  # each request repeats the one before
                hasher.update(msgspec.json.encode(packed(turn.recorded.request, previous)))
                previous = turn.recorded.request
            hasher.update(msgspec.json.encode(replace(turn, recorded=None, calls_before=(), calls_after=())))
            for call in (*turn.calls_before, *turn.calls_after):
                hasher.update(msgspec.json.encode(call.request))
    return hasher.hexdigest()[:20]
