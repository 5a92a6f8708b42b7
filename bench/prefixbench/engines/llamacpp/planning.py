"""Works out how many slots of llama.cpp fit, and lists the settings that are worth trying."""

import math
from functools import cached_property

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import BUFFER_PADDING_TOKENS, Checkpoints
from prefixbench.config.server import ServerConfig
from prefixbench.engines.command import flags
from prefixbench.engines.llamacpp import settings
from prefixbench.engines.llamacpp.launching import WORKING_BYTES
from prefixbench.engines.llamacpp.modelling import KEY_FLAGS, VALUE_FLAGS, cached_shape, llamacpp_cache, warm_up
from prefixbench.engines.memory import gguf_weight_bytes, sequence_bytes
from prefixbench.engines.modelling import Modelled
from prefixbench.engines.planning import CHANGES_ANSWERS, VISIBLE_SHARE, Choice, Planner, parameters
from prefixbench.models.defaults import GIB
from prefixbench.models.shape import Kind, ModelShape
from prefixbench.models.user_mark import user_mark

MIB = 2**20
MOST_SLOTS = 256
SIMILARITY_FLAGS, HOST_FLAGS = ("--slot-prompt-similarity", "-sps"), ("--cache-ram", "-cram")
CLOSE_CHECKPOINT_TOKENS = 2048


def _padded(tokens: int) -> int:
    return math.ceil(tokens / BUFFER_PADDING_TOKENS) * BUFFER_PADDING_TOKENS


class LlamaCppPlanner(Planner):
    sizing_flags = ("--ctx-size", "-c", "--parallel", "-np", "--kv-unified", "-kvu")

    @cached_property
    def _shape(self) -> ModelShape:
        return cached_shape(self.setup)

    @cached_property
    def _cache_bytes(self) -> float:
        model, usable_bytes = self.setup.model, self.memory.device_bytes
        if self.setup.device != "cpu":
            usable_bytes = usable_bytes * VISIBLE_SHARE - WORKING_BYTES
        if model.is_gguf:
            return max(0, usable_bytes - model.gguf_file.size_bytes)
        return max(0, usable_bytes - gguf_weight_bytes(parameters(model), self.setup.config.quantization))

    @property
    def _window_buffer_tokens(self) -> int:
        setup = self.setup
        if setup.flags.has("--swa-full"):
            return _padded(setup.context)
        micro_batch_tokens = setup.flags.whole(Checkpoints.micro_batch_tokens, "--ubatch-size", "-ub", least=1)
        return _padded(min(setup.context, self._shape.window_tokens + micro_batch_tokens))

    @property
    def slot_bytes(self) -> int:
        return sequence_bytes(self._shape, _padded(self.setup.context), self._window_buffer_tokens)

    @cached_property
    def _slots(self) -> int:
        return min(self.setup.config.slots or MOST_SLOTS, int(self._cache_bytes / self.slot_bytes))

    @property
    def _host_mib(self) -> int:
        """Where the slots lie in host memory too, the host cache also gets what they leave."""
        if self.setup.config.host_cache_mib is not None or self.setup.flags.has(*HOST_FLAGS):
            return settings.host_cache_mib(self.setup)
        left_bytes = 0 if self.on_gpu else self._cache_bytes - self._slots * self.slot_bytes
        return int((self.memory.host_bytes + left_bytes) / MIB)

    @property
    def capacity_tokens(self) -> int:
        return self._slots * self.setup.context

    def _modelled(self, share: float) -> Modelled:
        setup, slots = self.setup, max(1, int(self._slots * share + 1e-9))
        host_mib = self._host_mib if self._host_mib < 0 else int(self._host_mib * share)
        mark = user_mark(setup.prompter) if setup.prompter and setup.model.needs_checkpoints else ""
        return llamacpp_cache(self._shape, setup.flags, self.version, slots, host_mib, mark)

    def empty_cache(self, share: float) -> CacheModel:
        cache = self._modelled(share).cache
        warm_up(cache, self._host_mib)
        return cache

    def config(self) -> ServerConfig:
        # A launch on some CPUs would choose wider values by itself.
        unset = [names[0] for names in (KEY_FLAGS, VALUE_FLAGS) if not self.setup.flags.has(*names)]
        config = self._config_with([word for flag in unset for word in (flag, "f16")])
        host_mib = None if self.setup.flags.has(*HOST_FLAGS) else self._host_mib
        return config.model_copy(update={"slots": self._slots, "host_cache_mib": host_mib})

    def command(self, model: str) -> list[str]:
        setup, config = self.setup, self.config()
        source = ["--model", model if setup.model.is_gguf else f"MODEL-{config.quantization}.gguf"]
        if setup.model.is_gguf and model != setup.model.name:  # only its header is at hand
            source = ["--hf-repo", model.partition(":")[0], "--hf-file", setup.model.path.name]
        arguments = flags(
            ctx_size=setup.context * self._slots,
            parallel=self._slots,
            cache_ram=config.host_cache_mib,
            gpu_layers="0" if setup.device == "cpu" else "all",
            chat_template_file=setup.template_file,
        )
        return ["llama-server", *source, *arguments, *config.args]

    def choices(self) -> list[Choice]:
        setup, found = self.setup, []
        if self._shape.kind is Kind.WINDOW and not setup.flags.has("--swa-full"):
            found.append(Choice("saved states", "keep whole windows", ("--swa-full",)))
        spacing_flags = rules.llamacpp_rules(self.version).spacing_flags
        if self._shape.kind is not Kind.PLAIN and not setup.flags.has(*spacing_flags, "--ctx-checkpoints"):
            closer = (spacing_flags[0], str(CLOSE_CHECKPOINT_TOKENS))
            found.append(Choice("saved states", "closer checkpoints", closer))
            found.append(Choice("saved states", "4 checkpoints a slot", ("--ctx-checkpoints", "4")))
        if not setup.flags.has(*SIMILARITY_FLAGS):
            for share in (0.5, 0.75, 0.9):
                name = f"reuse a slot from a {share:.0%} match"
                found.append(Choice("choice of slot", name, (SIMILARITY_FLAGS[0], str(share))))
            found.append(Choice("choice of slot", "always take the oldest slot", (SIMILARITY_FLAGS[0], "0")))
        if not setup.config.slots and self._slots > 1:
            half = self._slots // 2
            found.append(Choice("slots", f"half the slots ({half})", settings={"slots": half}))
            if not setup.flags.has(*SIMILARITY_FLAGS):  # each request then saves what it finds in the slot
                swapping = (SIMILARITY_FLAGS[0], "0")
                found.append(Choice("slots", "one slot, swapped to host memory", swapping, {"slots": 1}))
        if self._slots > 1:
            price = "the agent must send id_slot"
            found.append(Choice("pinning", "a fixed slot for each agent", load={"pin_slots": True}, price=price))
        if setup.config.host_cache_mib is None and not setup.flags.has(*HOST_FLAGS):
            if self._host_mib:
                found.append(Choice("host cache", "no host cache", settings={"host_cache_mib": 0}))
            if self.on_gpu:
                size_gib, price = self._larger_host_cache(self._cache_bytes)
                larger = {"host_cache_mib": size_gib * GIB // MIB}
                found.append(Choice("host cache", f"a host cache of {size_gib} GB", settings=larger, price=price))
        if not setup.flags.has(*KEY_FLAGS, *VALUE_FLAGS):
            smaller = (KEY_FLAGS[0], "q8_0", VALUE_FLAGS[0], "q8_0", "--flash-attn", "on")
            found.append(Choice("precision", "an 8-bit cache", smaller, price=CHANGES_ANSWERS))
        return found

    def notes(self) -> list[str]:
        modelled = self._modelled(1)
        notes = modelled.notes()
        if not self.setup.model.is_gguf:
            notes.append(
                f"MODEL-{self.setup.config.quantization}.gguf stands for the model's GGUF file. "
                "Give --model that file or its repository, and the plan uses its true size."
            )
        if modelled.used and not self.setup.config.version:
            notes.append("Older builds have other checkpoints and flags: name yours, as in --set server.version=b9222.")
        if modelled.used:
            each_bytes = sequence_bytes(self._shape, 0, self._window_buffer_tokens)
            checkpoints = self._slots * self.setup.flags.whole(Checkpoints.most, "--ctx-checkpoints")
            most_gib = checkpoints * each_bytes / GIB
            notes.append(f"The slots' checkpoints can take up to {most_gib:,.1f} GB more of host memory.")
        return notes


PLANNER = LlamaCppPlanner
