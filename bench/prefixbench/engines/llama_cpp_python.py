"""llama-cpp-python's server: one sequence, one request at a time, and counts only in its log."""

import asyncio
import re
import secrets
import time
from functools import cached_property
from pathlib import Path
from typing import TextIO

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json, user
from prefixbench.core.ports import LOOPBACK
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.engines.base import Engine, Reset, Resolved
from prefixbench.engines.command import Command
from prefixbench.engines.install import installed_python, package_version, pins, python_env
from prefixbench.engines.llamacpp import note_instruction_sets
from prefixbench.models.prompter import Dialect
from prefixbench.wire.client import Client

_HIT = re.compile(r"(\d+) prefix-match hit, remaining (\d+) prompt tokens")
_PREFILL = re.compile(r"prompt eval time = +([\d.]+) ms / +(\d+) tokens")
_DECODE = re.compile(r":\s+eval time = +([\d.]+) ms")
_END = "total time ="
BATCH_TOKENS = 512
GPU_BUILD = {"cuda": "-DGGML_CUDA=on", "metal": "-DGGML_METAL=on"}


class LlamaCppPython(Engine):
    name = "llama-cpp-python"
    owner = "me"
    reads_gguf = True
    may_truncate = False
    dialect = Dialect(parses_arguments=False, reads_reasoning_key=False, rebuilds_tools=False)
    output_margin_tokens = 1
    count_fix = "its counts are only in its log, so let prefixbench launch it"
    ready_path = "/v1/models"
    settings = ("quantization",)

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self._turn = asyncio.Lock()
        self._held_tokens: int | None = None  # the length of its sequence

    def check(self) -> None:
        super().check()
        if self.model.is_gguf and self.config.chat_template:
            raise UserError("llama-cpp-python uses the template in the GGUF file: remove server.chat_template.")

    @cached_property
    def python(self) -> Path:
        own = None if self.config.package else installed_python("llama_cpp")
        requirements = [self.config.package] if self.config.package else pins(self.name)
        return own or python_env(self.name, requirements, cmake_args=GPU_BUILD.get(self.device))

    @property
    def _saved_tokens(self) -> int:
        return (self.config.cache_tokens or self.context) - self.context if self.config.caching else 0

    def arguments(self, port: int) -> list[str]:
        options = {
            "model": self.model.gguf(self.config.quantization, self.template_file),
            "model_alias": self.served_name,
            "host": LOOPBACK,
            "port": port,
            "n_ctx": self.context,
            "n_gpu_layers": 0 if self.device == "cpu" else -1,
            "flash_attn": "true",
            "logits_all": "false",  # else it allocates context × vocabulary floats
            "interrupt_requests": "false",  # else a waiting request ends the running one with a clean [DONE]
        }
        if self._saved_tokens:
            size = self._saved_tokens * self.model.kv_bytes_per_token(2)
            options |= {"cache": "true", "cache_type": "ram", "cache_size": size}
        return [word for name, value in options.items() for word in (f"--{name}", str(value))]

    def command(self, port: int, scratch: Path) -> Command:
        return Command([str(self.python), "-m", "llama_cpp.server", *self.arguments(port)])

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        if self.log is None:
            return Resolved(block_tokens=1, slots=1)
        trained = re.search(r"n_ctx_train += (\d+)", self.log.read_text(errors="replace"))
        resolved = Resolved(
            version=package_version(self.python, self.name),
            context=min(self.context, int(trained[1])) if trained else self.context,
            block_tokens=1,
            cache_tokens=self.context + self._saved_tokens,
            slots=1,
            caching=self.config.caching,
            precision=self.model.path.stem if self.model.is_gguf else self.config.quantization,
        )
        note_instruction_sets(resolved, self.log, self.device)
        return resolved

    def resets(self) -> tuple[Reset, ...]:
        return ("restart",) if self._saved_tokens or self.user_value("--cache") else ("flush", "restart")

    async def flush(self, client: Client) -> bool:
        """Unrelated text takes the only sequence's place."""
        return not (await self._logged_chat(client, self.body(Request([user(secrets.token_hex(4))])))).error

    def body(self, request: Request) -> Json:
        body = super().body(request)
        # A null content fails its validation.
        body["messages"] = [m if m.get("content") is not None else {**m, "content": ""} for m in request.messages]
        if request.fixed_length and request.max_tokens > 1:
            body["min_tokens"] = request.max_tokens
        return body

    async def chat(self, client: Client, body: Json) -> Reply:
        # The server takes one request at a time. Queueing here instead ties each part of the log to its request.
        asked_at = time.perf_counter()
        async with self._turn:
            queue_s = time.perf_counter() - asked_at
            if not self.config.caching:
                await self.flush(client)  # no flag stops it from reusing its sequence
            reply = await self._logged_chat(client, body)
        reply.queue_s, reply.slot = queue_s, 0
        for name in ("ttft_s", "first_chunk_s", "total_s"):
            if (elapsed_s := getattr(reply, name)) is not None:
                setattr(reply, name, elapsed_s + queue_s)
        return reply

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        async with self._turn:
            with Path(str(self.log)).open(errors="replace") as log:
                log.seek(0, 2)
                reply = await super().prefill(client, tokens, turn_body, served)
                if reply.prompt_tokens is not None:  # else its lines would be taken for the next request's
                    await _request_log(log)
        self._held_tokens = None if self._saved_tokens else reply.prompt_tokens
        return reply

    async def _logged_chat(self, client: Client, body: Json) -> Reply:
        if self.log is None:
            return await client.chat(body)
        with self.log.open(errors="replace") as log:
            log.seek(0, 2)
            reply = await client.chat(body)
            if not reply.error and not reply.abandoned:
                read_log(await _request_log(log), reply, body["max_tokens"], self._held_tokens)
        prompt, output = reply.prompt_tokens, reply.output_tokens
        self._held_tokens = prompt + output - 1 if prompt and output and not self._saved_tokens else None
        return reply


async def _request_log(log: TextIO) -> str:
    """Gives what the server logs for the request that has just ended. That comes a moment after the reply."""
    text = ""
    for _ in range(1000):
        text += log.read()
        if _END in text:
            return text
        await asyncio.sleep(0.002)
    return ""


def read_log(text: str, reply: Reply, max_tokens: int, held_tokens: int | None) -> None:
    hit, prefill, decode = _HIT.search(text), _PREFILL.search(text), _DECODE.search(text)
    if not prefill or not decode or text.count(_END) > 1:
        return
    reply.prefill_s, reply.decode_s = float(prefill[1]) / 1000, float(decode[1]) / 1000
    reply.output_tokens = max_tokens if reply.finish_reason == "length" else None
    if hit:
        reply.cached_tokens, reply.prompt_tokens = int(hit[1]), int(hit[1]) + int(hit[2])
        if hit[2] == "1":  # a batch of one token is logged as decoding
            reply.prefill_s = reply.decode_s = None
    elif "already cached" in text:  # the prompt is exactly its sequence, whose last logits it still has
        reply.cached_tokens = reply.prompt_tokens = held_tokens
    elif int(prefill[2]) % BATCH_TOKENS:
        reply.cached_tokens, reply.prompt_tokens = 0, int(prefill[2])
