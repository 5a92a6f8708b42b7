"""Works out how many slots of llama.cpp fit, and lists the settings that are worth trying."""

import math
from functools import cached_property

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import BUFFER_PADDING_TOKENS, VALUE_BYTES, Checkpoints
from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import unknown
from prefixbench.engines.command import flags
from prefixbench.engines.llamacpp import settings
from prefixbench.engines.llamacpp.modelling import llamacpp_cache
from prefixbench.engines.modelling import Modelled
from prefixbench.engines.planning import CHANGES_ANSWERS, GIB, VISIBLE_SHARE, Choice, Planner, parameters, stored_shape
from prefixbench.models.shape import Kind, ModelShape
from prefixbench.models.user_mark import user_mark

MIB = 2**20
MOST_SLOTS = 256
OVERHEAD_BYTES = GIB  # on an accelerator, for its compute buffers and its driver
# For each value, with the scales of its block.
TYPE_BITS = {
    "f32": 32,
    "f16": 16,
    "bf16": 16,
    "q8_0": 8.5,
    "q5_1": 6,
    "q5_0": 5.5,
    "q4_1": 5,
    "q4_0": 4.5,
    "iq4_nl": 4.5,
}
KEY_FLAGS, VALUE_FLAGS = ("--cache-type-k", "-ctk"), ("--cache-type-v", "-ctv")
SIMILARITY_FLAGS, HOST_FLAGS = ("--slot-prompt-similarity", "-sps"), ("--cache-ram", "-cram")
CLOSE_CHECKPOINT_TOKENS = 2048


def _padded(tokens: int) -> int:
    return math.ceil(tokens / BUFFER_PADDING_TOKENS) * BUFFER_PADDING_TOKENS


class LlamaCppPlanner(Planner):
    sizing_flags = ("--ctx-size", "-c", "--parallel", "-np", "--kv-unified", "-kvu")

    @cached_property
    def _shape(self) -> ModelShape:
        bits = 0.0
        for names in (KEY_FLAGS, VALUE_FLAGS):
            name = self.setup.flags.value(*names) or "f16"
            if name not in TYPE_BITS:
                raise unknown(f"value of {names[0]}", name, TYPE_BITS)
            bits += TYPE_BITS[name] / 2
        return stored_shape(self.setup.model.shape, bits / 8)

    @cached_property
    def _cache_bytes(self) -> float:
        model, usable_bytes = self.setup.model, self.memory.device_bytes
        if self.setup.device != "cpu":
            usable_bytes = usable_bytes * VISIBLE_SHARE - OVERHEAD_BYTES
        if model.is_gguf:
            return max(0, usable_bytes - model.gguf_file.size_bytes)
        return max(0, usable_bytes - parameters(model) * TYPE_BITS[self.setup.config.quantization] / 8)

    @property
    def _window_buffer_tokens(self) -> int:
        setup = self.setup
        if setup.flags.has("--swa-full"):
            return _padded(setup.context)
        micro_batch_tokens = setup.flags.whole(Checkpoints.micro_batch_tokens, "--ubatch-size", "-ub", least=1)
        return _padded(min(setup.context, self._shape.window_tokens + micro_batch_tokens))

    @property
    def slot_bytes(self) -> int:
        shape = self._shape
        full_bytes = _padded(self.setup.context) * shape.full_bytes_per_token(VALUE_BYTES)
        return full_bytes + self._window_buffer_tokens * shape.window_bytes_per_token(VALUE_BYTES) + shape.state_bytes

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
        return llamacpp_cache(self._shape, setup.flags, setup.config.version, slots, host_mib, mark)

    def empty_cache(self, share: float) -> CacheModel:
        return self._modelled(share).cache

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
        spacing_flags = rules.llamacpp_rules(setup.config.version).spacing_flags
        if self._shape.kind is not Kind.PLAIN and not setup.flags.has(*spacing_flags, "--ctx-checkpoints"):
            closer = (spacing_flags[0], str(CLOSE_CHECKPOINT_TOKENS))
            found.append(Choice("saved states", "closer checkpoints", closer))
            found.append(Choice("saved states", "4 checkpoints a slot", ("--ctx-checkpoints", "4")))
        if not setup.flags.has(*SIMILARITY_FLAGS):
            for share in (0.5, 0.75):
                name = f"reuse a slot only if {share:.0%} of the prompt matches"
                found.append(Choice("choice of slot", name, (SIMILARITY_FLAGS[0], str(share))))
            found.append(Choice("choice of slot", "always take the oldest slot", (SIMILARITY_FLAGS[0], "0")))
        if not setup.config.slots and self._slots > 1:
            half = self._slots // 2
            found.append(Choice("slots", f"half the slots ({half})", settings={"slots": half}))
        if self._host_mib and setup.config.host_cache_mib is None and not setup.flags.has(*HOST_FLAGS):
            found.append(Choice("host cache", "no host cache", settings={"host_cache_mib": 0}))
        if not setup.flags.has(*KEY_FLAGS, *VALUE_FLAGS):
            smaller = (KEY_FLAGS[0], "q8_0", VALUE_FLAGS[0], "q8_0", "--flash-attn", "on")
            found.append(Choice("precision", "8-bit cache", smaller, price=CHANGES_ANSWERS))
        return found

    def notes(self) -> list[str]:
        modelled, shape = self._modelled(1), self._shape
        notes = modelled.notes()
        if modelled.used:
            each_bytes = shape.state_bytes + self._window_buffer_tokens * shape.window_bytes_per_token(VALUE_BYTES)
            checkpoints = self._slots * self.setup.flags.whole(Checkpoints.most, "--ctx-checkpoints")
            notes.append(f"The slots' checkpoints take up to {checkpoints * each_bytes / GIB:.2g} GB more host memory.")
        return notes


PLANNER = LlamaCppPlanner
