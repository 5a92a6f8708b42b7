"""Builds the model of llama.cpp's cache."""

from dataclasses import replace
from functools import cached_property

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.caches.checkpoints import Checkpoints, saved_token_bytes
from prefixbench.caches.slots import EagerSlots, Slots
from prefixbench.core.errors import unknown
from prefixbench.core.prefix import Tokens
from prefixbench.engines.llamacpp import aborts, settings
from prefixbench.engines.memory import GGUF_BITS
from prefixbench.engines.modelling import UNLIMITED_TOKENS, Modelled, Modeller
from prefixbench.engines.planning import stored_shape
from prefixbench.engines.setup import Setup
from prefixbench.engines.user_flags import UserFlags
from prefixbench.models.shape import Kind, ModelShape
from prefixbench.models.user_mark import user_mark

KEY_FLAGS, VALUE_FLAGS = ("--cache-type-k", "-ctk"), ("--cache-type-v", "-ctv")


class LlamaCppModeller(Modeller):
    @property
    def version(self) -> str:
        return rules.llamacpp_rules(self.setup.config.version).version

    def empty_cache(self) -> Modelled:
        setup = self.setup
        slots, host_mib = settings.slots(setup), settings.host_cache_mib(setup)
        version = setup.config.version
        is_conda_x86 = setup.device == "cpu" and "cpu_mkl" in (version or "")  # which we launch with 32-bit values
        shape = cached_shape(setup, "f32" if is_conda_x86 else "f16")
        modelled = llamacpp_cache(shape, setup.flags, version, slots, host_mib, self._user_mark)
        warm_up(modelled.cache, host_mib)
        return replace(modelled, cache_tokens=slots * setup.context, slots=slots, details={"host_cache_mib": host_mib})

    @cached_property
    def _user_mark(self) -> Tokens:
        prompter = self.setup.prompter
        return user_mark(prompter) if prompter and self.setup.model.needs_checkpoints else ""

    @property
    def least_output_tokens(self) -> int:
        return aborts.least_output_tokens(is_known_plain=not self.setup.model.needs_checkpoints)

    def cached_script(self, script: Tokens, output_tokens: int) -> Tokens:
        if not self.setup.model.needs_checkpoints:
            return script
        return aborts.safe_script(script, output_tokens, self.setup.flags)


def cached_shape(setup: Setup, usual_type: str = "f16") -> ModelShape:
    """Gives the model's shape at the precision of the cache, which the user's flags may set."""
    bits = 0.0
    for names in (KEY_FLAGS, VALUE_FLAGS):
        name = setup.flags.value(*names) or usual_type
        if name not in GGUF_BITS:
            raise unknown(f"value of {names[0]}", name, GGUF_BITS)
        bits += GGUF_BITS[name] / 2
    return stored_shape(_with_wide_states(setup.model.shape), bits / 8)


def _with_wide_states(shape: ModelShape) -> ModelShape:
    """llama.cpp keeps all of a recurrent state in 32 bits."""
    state_bytes = shape.layer_state_bytes + shape.layer_16_bit_state_bytes
    return replace(shape, layer_state_bytes=state_bytes, layer_16_bit_state_bytes=0)


def warm_up(cache: CacheModel, host_cache_mib: int) -> None:
    """With a host cache, a cold start is a restart and one request. That decides which slot is the oldest."""
    if host_cache_mib:
        cache.serve("\0", "")


def llamacpp_cache(
    shape: ModelShape, flags: UserFlags, version: str | None, slots: int, host_cache_mib: int, user_mark: Tokens = ""
) -> Modelled:
    """A negative `host_cache_mib` sets no limit. `user_mark` is the tokens that start a user's message."""
    host_tokens = (host_cache_mib << 20) // saved_token_bytes(shape)
    if host_cache_mib < 0:
        host_tokens = UNLIMITED_TOKENS
    similarity = flags.number("--slot-prompt-similarity", "-sps")
    keeps_all_tokens = shape.kind is Kind.WINDOW and flags.has("--swa-full")
    chosen, checkpoints = rules.llamacpp_rules(version), None
    if shape.kind is not Kind.PLAIN and not keeps_all_tokens:
        batch_tokens = flags.whole(Checkpoints.batch_tokens, "--batch-size", "-b", least=1)
        micro_batch_tokens = flags.whole(Checkpoints.micro_batch_tokens, "--ubatch-size", "-ub", least=1)
        checkpoints = chosen.checkpoints(
            shape,
            most=flags.whole(Checkpoints.most, "--ctx-checkpoints", "--swa-checkpoints", "-ctxcp"),
            spacing_tokens=flags.whole(Checkpoints.spacing_tokens, *chosen.spacing_flags, least=-1),
            batch_tokens=batch_tokens,
            micro_batch_tokens=min(batch_tokens, micro_batch_tokens),
            user_mark=user_mark,
        )
    least_similarity = 0.1 if similarity is None else similarity
    cache = Slots(slots, host_tokens, least_similarity, checkpoints)
    if chosen.saves_idle_slots:
        cache = EagerSlots(slots, host_tokens, least_similarity, checkpoints, not flags.has("--no-cache-idle-slots"))
    return Modelled(cache, 1, (chosen,))


MODELLER = LlamaCppModeller
