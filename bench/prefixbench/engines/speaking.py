"""The part of an engine that sends requests. The base class suits any OpenAI-compatible server."""

import secrets
from functools import cached_property
from typing import Any

from prefixbench.core.errors import RunError
from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.engines.origin import Attached, Launched, Origin
from prefixbench.engines.resolved import Resolved
from prefixbench.models.tokenizer import load_tokenizer
from prefixbench.wire.client import Client
from prefixbench.wire.usage import read_usage

CACHE_FIELDS = ("model", "cache_salt", "extra_key", "lora", "lora_path")  # they decide which cache a request uses


class Speaker:
    least_output_tokens = 1

    def __init__(self, origin: Origin) -> None:
        self.origin, self.facts = origin, origin.facts
        self.thinks = False  # its model reasons before it answers
        self._length_field, self._takes_temperature = "max_tokens", True

    def adapt(self, refusal: str) -> str | None:
        """Changes later requests so that they avoid this refusal. Gives a note on the change, if there is one."""
        if "max_completion_tokens" in refusal and self._length_field == "max_tokens":
            # OpenAI's reasoning models ask for this. They hide their reasoning, and take no tiny limit.
            self._length_field, self.thinks, self.least_output_tokens = "max_completion_tokens", True, 16
            return "The server refuses max_tokens, so requests have a max_completion_tokens of at least 16."
        if "temperature" in refusal and self._takes_temperature:
            self._takes_temperature = False
            return "The server refuses a temperature of 0, so its own answers may differ from run to run."
        return None

    def adapted(self, body: Json) -> Json:
        """Gives a finished body with the changes that `adapt` has settled on."""
        body = dict(body)
        body[self._length_field] = body.pop("max_tokens")
        if not self._takes_temperature:
            del body["temperature"]
        return body

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        """Asks the server for its settings. `listing` is the model's entry in /v1/models."""
        return Resolved(context=listing.get("max_model_len"))

    async def flush(self, client: Client) -> bool:
        return False

    def body(self, request: Request) -> Json:
        if request.max_tokens < self.least_output_tokens:
            request = request.generating(self.least_output_tokens)
        body = {
            **request.options,
            "model": self.origin.served_name,
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.tools:
            body["tools"] = request.tools
        else:
            body.pop("tool_choice", None)
        if request.json_reply:
            body["response_format"] = {"type": "json_object"}
        if self.facts.fixes_length and request.fixed_length and request.max_tokens > 1:
            body["ignore_eos"] = True
        return body

    def bypass_fields(self) -> Json:
        """Fields that make one request miss the cache. With none, it gets a nonce."""
        if self.facts.obeys_salt and isinstance(self.origin, Launched):
            return {"cache_salt": secrets.token_hex(8)}
        return {}

    def slot_fields(self, slot: int) -> Json:
        return {}

    async def chat(self, client: Client, body: Json) -> Reply:
        """Sends one request, and adds what only this engine reports."""
        return await client.chat(body)

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        """The server's own tokens of the rendered prompt, where it offers them."""
        return None

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        """Puts exactly these tokens into the cache, on top of the turn that `served` answered."""
        answer = await client.json(f"{client.api}/completions", self._prefill_body(tokens, turn_body))
        reply = Reply()
        try:
            reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = read_usage(answer.get("usage") or {})
        except ValueError as error:
            reply.error = str(error)
        if reply.prompt_tokens != len(tokens):
            reply.error = "the server refused the tokens, or read them differently"
        return reply

    def _prefill_body(self, tokens: Tokens, turn_body: Json) -> Json:
        ids = list(map(ord, tokens))
        prompt = ids if self.facts.takes_token_ids else self._tokenizer.decode(ids, skip_special_tokens=False)
        same_cache = {key: turn_body[key] for key in CACHE_FIELDS if turn_body.get(key) is not None}
        return {**same_cache, "prompt": prompt, "max_tokens": 1, "temperature": 0}

    @cached_property
    def _tokenizer(self) -> Any:
        if isinstance(self.origin, Attached):
            raise RunError("The tokenizer of an attached server is not known.")
        return load_tokenizer(self.origin.setup.model, self.facts.dialect.uses_transformers)


def prompt_fields(body: Json) -> Json:
    return {key: body[key] for key in ("model", "messages", "tools", "chat_template_kwargs") if key in body}


def seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
