"""Settles what `simulate` predicts, so that nothing depends on the machine that it runs on."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.hardware import Device
from prefixbench.core.messages import Json
from prefixbench.models import default_model, hub
from prefixbench.runner.experiment import Experiment

DEFAULT_DEVICE: Device = "cuda"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:.+)?")


def load_prediction(load: Callable[[Json], Experiment]) -> Experiment:
    """`load` reads the user's config with some dotted keys set. The user's own overrides go before those."""
    as_written = load({})
    keys: Json = {"summaries": "scripted"}  # no model is there to write one
    if as_written.config.server.device is None:
        if any(arm.server.device for arm in as_written.arms):
            keys["on_accelerator"] = {}  # machines that are compared get the same workload
        else:
            keys["server.device"] = DEFAULT_DEVICE
    experiment = load(keys)
    servers = [_settled(arm.server) for arm in experiment.arms]
    for model in {str(server.model) for server in servers}:
        if _HUB_ID.fullmatch(model) and not Path(model).exists():
            hub.refuse_gguf_download(model)
    arms = [replace(arm, server=server) for arm, server in zip(experiment.arms, servers, strict=True)]
    return replace(experiment, arms=arms)


def _settled(config: ServerConfig) -> ServerConfig:
    if config.url:
        raise UserError("simulate takes no url: name the engine and the model.")
    device = config.device or DEFAULT_DEVICE
    # The original model has its tokenizer in a small file, where a GGUF has it beside the weights.
    model = config.model or default_model(reads_gguf=False, device=device)
    return config.model_copy(update={"device": device, "model": model})
