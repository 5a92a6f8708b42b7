"""llama.cpp's llama-server."""

import platform
import re
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from prefixbench.caches import Slots
from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json, user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.core.scrubbing import without_secrets
from prefixbench.engines.base import UNLIMITED_TOKENS, Engine, Reset, Resolved, flags, seconds
from prefixbench.engines.command import Command
from prefixbench.engines.install import conda_prefix
from prefixbench.models.prompter import Dialect
from prefixbench.wire.client import Client, count_from_timings

CONDA_BUILDS = {"cuda": "cuda*", "metal": "*", "cpu": "cpu*"}  # every Apple-silicon build has Metal
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512f": "AVX512"}  # the CPU's name → llama.cpp's
DEFAULT_HOST_CACHE_MIB = 8192
CHECKPOINT_GAP_TOKENS = 4  # before the end of a prompt


class LlamaCpp(Engine):
    name = "llamacpp"
    owner = "llamacpp"
    reads_gguf = True
    has_slots = True
    fixes_length = True
    takes_token_ids = True
    may_truncate = False
    dialect = Dialect(reads_reasoning_key=False, missing_description="")
    output_margin_tokens = 1
    count_fix = "use a newer llama.cpp"
    settings = ("slots", "host_cache_mib", "quantization")
    counters: ClassVar = {
        "uncached_tokens": "llamacpp:prompt_tokens_total",
        "cached_tokens": "llamacpp:prompt_tokens_cached_total",
        "output_tokens": "llamacpp:tokens_predicted_total",
        "prefill_s": "llamacpp:prompt_seconds_total",
    }
    gauges: ClassVar = {"running": "llamacpp:requests_processing", "waiting": "llamacpp:requests_deferred"}

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._needs_verbose_flag = False
        self._slots = 0

    def check(self) -> None:
        super().check()
        capacity = self.config.cache_tokens
        if capacity and (capacity != self.slots * self.context or self.config.host_cache_mib):
            raise UserError(
                f"llama.cpp's capacity is slots × context ({self.slots} × {self.context:,}) with no host cache: "
                "make server.cache_tokens agree."
            )

    @property
    def slots(self) -> int:
        return self.config.slots or (self.config.cache_tokens or self.context) // self.context

    @property
    def host_cache_mib(self) -> int:
        if given := self.user_value("--cache-ram", "-cram"):
            return int(given) if given.lstrip("-").isdigit() else DEFAULT_HOST_CACHE_MIB
        if self.config.cache_tokens or not self.config.caching:
            return 0
        return DEFAULT_HOST_CACHE_MIB if self.config.host_cache_mib is None else self.config.host_cache_mib

    @cached_property
    def program(self) -> Path:
        found = shutil.which(Path(self.config.package or "llama-server").expanduser())
        if found:
            return Path(found).absolute()
        if self.config.package:
            raise UserError(f"{without_secrets(self.config.package)} is not a program: server.package must name one.")
        spec = f"llama.cpp >=9222 {CONDA_BUILDS[self.device]}"
        return conda_prefix("llamacpp", spec) / "bin" / "llama-server"

    @property
    def _attention_flags(self) -> dict[str, object]:
        if self.device != "cpu":
            return {}
        if not self._lacks_avx:
            return {"flash_attn": "on"}
        # With flash attention or 16-bit values, this build takes as long for 50 new tokens as for 600.
        return {"flash_attn": "off", "cache_type_k": "f32", "cache_type_v": "f32"}

    @property
    def _conda_record(self) -> Path | None:
        return next(self.program.resolve().parents[1].glob("conda-meta/llama.cpp-*.json"), None)

    @property
    def _lacks_avx(self) -> bool:
        """conda-forge builds for the oldest x86 processors."""
        return self._conda_record is not None and platform.machine() == "x86_64"

    def command(self, port: int, scratch: Path) -> Command:
        arguments = flags(
            model=self.model.gguf(self.config.quantization, self.template_file),
            alias=self.replica_name,
            threads=1 if self.model.is_weightless else self.cpu_threads,  # so little work is not worth sharing
            host=LOOPBACK,
            port=port,
            ctx_size=self.context * self.slots,
            parallel=self.slots,  # when given, each slot has a pool of its own
            cache_ram=self.host_cache_mib,
            no_cache_prompt=not self.config.caching,
            chat_template_file=self.template_file,
            **self._attention_flags,
            gpu_layers="0" if self.device == "cpu" else "all",
            metrics=True,
            slot_save_path=scratch,  # enables erasing a slot
            no_webui=True,
            offline=True,
            timeout=round(self.config.timeout_s) + 1,
            verbose=self._needs_verbose_flag,
            log_disable=self._needs_verbose_flag,  # a verbose log holds every prompt, and is slow
        )
        return Command([str(self.program), *arguments])

    async def wants_relaunch(self, client: Client) -> bool:
        """Older builds name the slot only under --verbose."""
        self._slots = (await client.json("/props")).get("total_slots", 0)
        if self._needs_verbose_flag or self._slots == 1:
            return False
        reply = await self.chat(client, self.body(Request([user("Hello")])))
        self._needs_verbose_flag = reply.slot is None
        return self._needs_verbose_flag

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        props = await client.json("/props")
        self._slots = props.get("total_slots", 0)
        limits = (props.get("default_generation_settings", {}).get("n_ctx"), listing.get("meta", {}).get("n_ctx_train"))
        context = min(filter(None, limits), default=None)
        resolved = Resolved(props.get("build_info"), context, block_tokens=1, slots=self._slots or None)
        if self.log is None:
            return resolved
        unified = self.user_value("--kv-unified", "-kvu") is not None
        resolved = replace(
            resolved,
            cache_tokens=context and context * (1 if unified else self._slots),
            caching=self.config.caching and self.user_value("--no-cache-prompt") is None,
            precision=self.model.path.stem if self.model.is_gguf else self.config.quantization,
            details={"host_cache_mib": self.host_cache_mib},
        )
        # conda-forge's build reports itself as b1.
        if self._conda_record:
            resolved.version = f"conda-forge {self._conda_record.stem}"
        if self._needs_verbose_flag:
            resolved.details["log"] = "start-up only: this build names slots only in verbose mode"
        note_instruction_sets(resolved, self.log, self.device)
        return resolved

    def cache_model(self) -> tuple[Slots, Resolved]:
        mib, similarity = self.host_cache_mib, self.user_number("--slot-prompt-similarity", "-sps")
        host_tokens = UNLIMITED_TOKENS if mib < 0 else (mib << 20) // self.model.kv_bytes_per_token(2)
        resolved = Resolved(block_tokens=1, cache_tokens=self.slots * self.context, slots=self.slots)
        resolved.details["host_cache_mib"] = mib
        return Slots(self.slots, host_tokens, 0.1 if similarity is None else similarity), resolved

    def resets(self) -> tuple[Reset, ...]:
        # No route clears the host cache.
        return ("restart",) if self.host_cache_mib else ("flush", "restart")

    async def flush(self, client: Client) -> bool:
        erased = [await client.json(f"/slots/{slot}?action=erase", {}) for slot in range(self._slots)]
        return bool(erased) and all(erased)

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if self._slots > 1:
            body["verbose"] = True
        if request.tools and body.get("ignore_eos"):
            # Newer builds refuse ignore_eos beside the grammar for tool calls. The tools stay in the prompt.
            body["tool_choice"] = "none"
        if body["max_tokens"] > 1:
            body["timings_per_token"] = True  # marks the first token even when the tool parser holds it back
        return body

    @property
    def least_output_tokens(self) -> int:
        """One token leaves just the prompt in the slot. On a recurrent model, b9222 aborts if that comes again."""
        is_known_plain = not self.config.url and not self.model.needs_checkpoints
        return 1 if is_known_plain else 2

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        if self.least_output_tokens > 1:
            tokens = self._without_abort(tokens, served)
        if len(tokens) == served.prompt_tokens:
            return Reply(error="nothing is left of the reply", prompt_tokens=0, cached_tokens=0)
        body = self.prefill_body(tokens, turn_body) | {"n_predict": 1}
        if served.slot is not None:
            body |= self.slot_fields(served.slot)
        reply = Reply(extras=await client.json("/completion", body))
        count_from_timings(reply)
        if reply.prompt_tokens != len(tokens):
            reply.error = "the server refused the tokens"
        return reply

    def _without_abort(self, tokens: Tokens, served: Reply) -> Tokens:
        """On a recurrent model, b9222 aborts when a prompt ends just where the slot or one of its checkpoints does.

        So the reply may be neither as long as what the model wrote, nor put a checkpoint at the end of its prompt.
        """
        prompt_tokens, batch_tokens = served.prompt_tokens or 0, self.user_number("--ubatch-size", "-ub") or 512
        unsafe_lengths = {(served.output_tokens or 1) - 1, CHECKPOINT_GAP_TOKENS, CHECKPOINT_GAP_TOKENS + batch_tokens}
        while len(tokens) > prompt_tokens and len(tokens) - prompt_tokens in unsafe_lengths:
            tokens = tokens[:-1]
        return tokens

    def bypass_fields(self) -> Json:
        return {"cache_prompt": False}

    def slot_fields(self, slot: int) -> Json:
        return {"id_slot": slot}

    async def chat(self, client: Client, body: Json) -> Reply:
        # It drops the connection after a stream, though it says keep-alive.
        reply = await client.chat(body, reuse_connection=False)
        timings = reply.extras.get("timings") or {}
        if reply.cached_tokens is None:
            reply.cached_tokens = timings.get("cache_n")
        if reply.abandoned:
            count_from_timings(reply)
        reply.prefill_s, reply.decode_s = (seconds(timings.get("prompt_ms")), seconds(timings.get("predicted_ms")))
        reply.slot = 0 if self._slots == 1 else reply.extras.get("__verbose", {}).get("id_slot", body.get("id_slot"))
        return reply

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        prompt = (await client.json("/apply-template", body)).get("prompt")
        return prompt and (await client.json("/tokenize", {"content": prompt, "add_special": True})).get("tokens")


def note_instruction_sets(resolved: Resolved, log: Path, device: hardware.Device) -> None:
    line = re.search(r"CPU : (.* = 1.*)", log.read_text(errors="replace"))
    if not line:
        return
    built = resolved.details["instruction_sets"] = re.findall(r"(\w+) = 1\b", line[1])
    unused = [name for flag, name in INSTRUCTION_SETS.items() if flag in hardware.cpu_flags() and name not in built]
    if unused and device == "cpu":
        resolved.notes.append(
            f"This llama.cpp build does not use the CPU's {' and '.join(unused)}, which slows decoding most. "
            "For true times, put llama-server from an official llama.cpp release on PATH."
        )
