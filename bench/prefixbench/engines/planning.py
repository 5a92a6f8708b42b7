"""The part of an engine that turns memory into a cache, and lists the settings that are worth trying."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import VALUE_BYTES
from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.engines.finding import engines_with, find_part
from prefixbench.engines.setup import Setup
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models import Model
from prefixbench.models.defaults import GIB
from prefixbench.models.shape import ModelShape

VISIBLE_SHARE = 0.98  # of a card's memory as it is sold; the driver keeps the rest
CHANGES_ANSWERS = "it can change the model's answers"


@dataclass(frozen=True)
class Memory:
    device_bytes: float  # of one card; on a CPU, what the weights and the cache may take
    host_bytes: float  # beside that, for a second tier of the cache


@dataclass(frozen=True)
class Choice:
    """One change to a server's settings."""

    topic: str  # choices of one topic exclude each other
    name: str
    args: tuple[str, ...] = ()
    settings: Json = field(default_factory=dict)  # other keys of `ServerConfig`
    load: Json = field(default_factory=dict)  # keys of `LoadConfig`, for what the agents would have to do
    price: str | None = None  # why it is shown and never advised


class Planner(ABC):
    sizing_flags: tuple[str, ...] = ()  # they would overrule the size that is worked out here

    def __init__(self, setup: Setup, memory: Memory) -> None:
        self.setup, self.memory = setup, memory
        self.on_gpu = setup.device == "cuda"
        for flag in self.sizing_flags:
            if setup.flags.has(flag):
                raise UserError(f"plan sizes the cache from --memory-gb: remove {flag} from server.args.")

    @property
    @abstractmethod
    def capacity_tokens(self) -> int:
        """Gives the size of the cache as the engine would report it, without any host tier."""

    @property
    def can_start(self) -> bool:
        return self.capacity_tokens >= self.setup.context

    @abstractmethod
    def config(self) -> ServerConfig:
        """Gives the settings with which `run` launches this server."""

    @abstractmethod
    def command(self, model: str) -> list[str]:
        """Gives the command line with which users launch it themselves."""

    @abstractmethod
    def empty_cache(self, share: float) -> CacheModel:
        """Builds the cache, with this share of each tier's size."""

    @abstractmethod
    def choices(self) -> list[Choice]:
        """Lists what could be changed. It leaves out what the user has set."""

    def notes(self) -> list[str]:
        return []

    @property
    def version(self) -> str | None:
        """Gives the version whose rules apply. None stands for the newest."""
        return self.setup.config.version

    @property
    def flags(self) -> UserFlags:
        """Gives the user's flags together with those that the plan adds."""
        return UserFlags(self.config().args)

    def _stored_shape(self, usual_value_bytes: int) -> ModelShape:
        """Follows --kv-cache-dtype, which vLLM and SGLang both have."""
        is_fp8 = (self.setup.flags.value("--kv-cache-dtype") or "").startswith("fp8")
        return stored_shape(self.setup.model.shape, 1 if is_fp8 else usual_value_bytes)

    def _larger_host_cache(self, device_cache_bytes: float) -> tuple[int, str]:
        """Gives a size in GiB that is well above both tiers of today, and the reason why it is not advised."""
        size_gib = 2 ** math.ceil(math.log2(max(1, 2 * max(self.memory.host_bytes, device_cache_bytes) / GIB)))
        return size_gib, f"it needs --host-memory-gb {size_gib}"

    def _config_with(self, args: list[str]) -> ServerConfig:
        config = self.setup.config
        return config.model_copy(update={"args": (*args, *config.args)})


def planner_of(setup: Setup, memory: Memory) -> Planner:
    part = find_part(setup.facts.name, "planning")
    if part is None:
        raise UserError(f"There is no cache model of {setup.facts.name}: plan for {engines_with('planning')}.")
    planner: Planner = part.PLANNER(setup, memory)
    return planner


def stored_shape(shape: ModelShape, value_bytes: float) -> ModelShape:
    """Gives a shape that takes as much memory at `VALUE_BYTES`, which the cache models assume, as this one does."""
    factor = value_bytes / VALUE_BYTES
    return replace(
        shape,
        full_values_per_token=round(shape.full_values_per_token * factor),
        window_values_per_token=round(shape.window_values_per_token * factor),
    )


def parameters(model: Model) -> int:
    if not model.shape.parameters:
        raise UserError(f"The size of {model.name} cannot be worked out from its config.json: name its GGUF file.")
    return model.shape.parameters


def loaded_weight_bytes(model: Model, value_bytes: int) -> int:
    """Gives the memory that vLLM or SGLang takes for the weights, when it computes with values of this size."""
    if model.is_gguf:
        raise UserError(f"{model.name} is a GGUF model, which only llama.cpp reads: name the original model.")
    # The index knows the true size, with any vision part. Without one, the size is worked out from the layers.
    indexed_bytes = model.read("model.safetensors.index.json").get("metadata", {}).get("total_size")
    if model.config.get("quantization_config"):
        return int(indexed_bytes or model.shape.weight_bytes or parameters(model))
    if not indexed_bytes:
        return parameters(model) * value_bytes
    stored_bytes = 4 if (model.config.get("dtype") or model.config.get("torch_dtype")) == "float32" else 2
    return int(indexed_bytes) * value_bytes // stored_bytes
