"""Sizes SGLang's pools, and lists the settings that are worth trying."""

import math
from functools import cached_property

from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import VALUE_BYTES
from prefixbench.caches.radix_states import Windows
from prefixbench.config.server import ServerConfig
from prefixbench.core.ports import LOOPBACK
from prefixbench.engines.command import flags
from prefixbench.engines.planning import (
    CHANGES_ANSWERS,
    VISIBLE_SHARE,
    Choice,
    Planner,
    loaded_weight_bytes,
)
from prefixbench.engines.sglang.launching import CUDA_CONTEXT_BYTES, USUAL_RESERVES_GIB, reasoning_parser, tool_parser
from prefixbench.engines.sglang.modelling import STATE_MEMORY_RATIO, sglang_cache
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models.defaults import GIB
from prefixbench.models.shape import Kind, ModelShape

RESERVED_SHARE = 0.18  # of a card, for activations and CUDA graphs: about what SGLang leaves on 48 and on 80 GB
SMALL_CHUNK_FLAGS = ("--chunked-prefill-size", "2048")  # with these, it needs only the reserve of its smallest cards
CPU_VALUE_BYTES = 4
SHARE_FLAG, HOST_FLAG, STATES_FLAG = "--mem-fraction-static", "--hicache-size", "--max-mamba-cache-size"
WINDOW_RATIO_FLAG, STATE_RATIO_FLAG = "--swa-full-tokens-ratio", "--mamba-full-memory-ratio"
WHOLE_WINDOWS_FLAG, HIERARCHY_FLAG = "--disable-hybrid-swa-memory", "--enable-hierarchical-cache"


class SglangPlanner(Planner):
    sizing_flags = ("--max-total-tokens", "--context-length", STATES_FLAG)

    @property
    def _value_bytes(self) -> int:
        return VALUE_BYTES if self.on_gpu else CPU_VALUE_BYTES

    @cached_property
    def _shape(self) -> ModelShape:
        return self._stored_shape(self._value_bytes)

    @property
    def _usual_reserve_gib(self) -> float:
        card_gib = self.memory.device_bytes * VISIBLE_SHARE / GIB
        return next(reserve_gib for below_gib, reserve_gib in USUAL_RESERVES_GIB if card_gib < below_gib)

    @property
    def _reserve_gib(self) -> float:
        """By itself SGLang would keep a third of a 24 GB card, for prefill chunks larger than a cached agent needs."""
        if self.setup.flags.has(SMALL_CHUNK_FLAGS[0]):
            return self._usual_reserve_gib
        least_gib, most_gib = USUAL_RESERVES_GIB[0][1], USUAL_RESERVES_GIB[-1][1]
        return min(most_gib, max(least_gib, RESERVED_SHARE * self.memory.device_bytes / GIB))

    @property
    def _memory_share(self) -> float:
        unreserved = 1 - self._reserve_gib * GIB / (self.memory.device_bytes * VISIBLE_SHARE)
        return self.setup.flags.number(SHARE_FLAG) or max(0.0, math.floor(1000 * unreserved) / 1000)

    @cached_property
    def _cache_bytes(self) -> float:
        usable_bytes = self.memory.device_bytes
        if self.on_gpu:
            cards = self.setup.flags.whole(1, "--tp-size", "--tensor-parallel-size", "--tp", least=1)
            usable_bytes = cards * max(0, usable_bytes * VISIBLE_SHARE - CUDA_CONTEXT_BYTES) * self._memory_share
        return max(0, usable_bytes - loaded_weight_bytes(self.setup.model, self._value_bytes))

    @property
    def capacity_tokens(self) -> int:
        """Windows and states have pools of their own, in a fixed ratio to that of the full layers."""
        shape, user_flags = self._shape, self.setup.flags
        token_bytes: float = shape.kv_bytes_per_token(VALUE_BYTES)
        if shape.kind is Kind.RECURRENT:
            token_bytes *= 1 + (user_flags.number(STATE_RATIO_FLAG) or STATE_MEMORY_RATIO)
        elif shape.kind is Kind.WINDOW and shape.full_layers and not user_flags.has(WHOLE_WINDOWS_FLAG):
            ratio = user_flags.number(WINDOW_RATIO_FLAG) or Windows.pool_ratio
            token_bytes = shape.full_bytes_per_token(VALUE_BYTES) + ratio * shape.window_bytes_per_token(VALUE_BYTES)
        return int(self._cache_bytes / token_bytes)

    def empty_cache(self, share: float) -> CacheModel:
        host_gb = (self.setup.flags.number(HOST_FLAG) or 0) * share
        scaled = UserFlags([*self.config().args, HOST_FLAG, str(host_gb)])
        return sglang_cache(self._shape, scaled, self.on_gpu, max(1, int(self.capacity_tokens * share))).cache

    def config(self) -> ServerConfig:
        if not self.on_gpu:
            return self.setup.config.model_copy(update={"cache_tokens": self.capacity_tokens})
        if self.setup.flags.has(SHARE_FLAG):
            return self.setup.config
        chunk_flags = SMALL_CHUNK_FLAGS if self._reserve_gib < 0.95 * self._usual_reserve_gib else ()
        return self._config_with([SHARE_FLAG, f"{self._memory_share:g}", *chunk_flags])

    def command(self, model: str) -> list[str]:
        config = self.config()
        arguments = flags(
            model_path=model,
            host=LOOPBACK,
            context_length=self.setup.context,
            max_running_requests=config.slots,
            max_total_tokens=config.cache_tokens,
            enable_cache_report=True,
            chat_template=self.setup.template_file,
            tool_call_parser=tool_parser(self.setup.template),
            reasoning_parser=reasoning_parser(self.setup.template),
            device=None if self.on_gpu else "cpu",
            dtype=None if self.on_gpu else "float32",
        )
        return ["python", "-m", "sglang.launch_server", *arguments, *config.args]

    def choices(self) -> list[Choice]:
        found, user_flags, kind = [], self.setup.flags, self._shape.kind
        if kind is Kind.WINDOW and not user_flags.has(WINDOW_RATIO_FLAG, WHOLE_WINDOWS_FLAG):
            found.append(Choice("saved states", "less memory for windows", (WINDOW_RATIO_FLAG, "0.4")))
            found.append(Choice("saved states", "keep whole windows", (WHOLE_WINDOWS_FLAG,)))
        if kind is Kind.RECURRENT and not user_flags.has(STATE_RATIO_FLAG):
            found.append(Choice("saved states", "less memory for states", (STATE_RATIO_FLAG, "0.45")))
            found.append(Choice("saved states", "more memory for states", (STATE_RATIO_FLAG, "1.8")))
        if self.on_gpu and not user_flags.has(HIERARCHY_FLAG):
            for size_gib, price in ((self.memory.host_bytes / GIB, None), self._larger_host_cache(self._cache_bytes)):
                size_gb = int(size_gib * GIB / 1e9)  # SGLang counts whole, decimal gigabytes
                if size_gb * 1e9 > self._cache_bytes:  # it does not start with a host pool below the device's
                    hierarchy = (HIERARCHY_FLAG, HOST_FLAG, str(size_gb))
                    found.append(Choice("host cache", f"a host cache of {size_gib:g} GB", hierarchy, price=price))
        if self.on_gpu and not user_flags.has("--kv-cache-dtype"):
            found.append(Choice("precision", "an 8-bit cache", ("--kv-cache-dtype", "fp8_e4m3"), price=CHANGES_ANSWERS))
        return found

    def notes(self) -> list[str]:
        return sglang_cache(self._shape, self.setup.flags, self.on_gpu, None).notes()


PLANNER = SglangPlanner
