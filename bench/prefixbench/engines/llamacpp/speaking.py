"""Sends requests to llama-server."""

from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.engines.llamacpp import aborts
from prefixbench.engines.origin import Launched, Origin
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker, seconds
from prefixbench.engines.user_flags import UserFlags
from prefixbench.wire.client import Client, count_from_timings


class LlamaCppSpeaker(Speaker):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._slots = 0  # until `inspect` has asked
        self._user_flags, self._is_known_plain = UserFlags(()), False
        if isinstance(origin, Launched):
            self._user_flags, self._is_known_plain = origin.setup.flags, not origin.setup.model.needs_checkpoints
        self.least_output_tokens = aborts.least_output_tokens(self._is_known_plain)

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        props = await client.json("/props")
        self._slots = props.get("total_slots", 0)
        limits = (props.get("default_generation_settings", {}).get("n_ctx"), listing.get("meta", {}).get("n_ctx_train"))
        context = min(filter(None, limits), default=None)
        return Resolved(props.get("build_info"), context, block_tokens=1, slots=self._slots or None)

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

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        if not self._is_known_plain:
            prompt, script = tokens[: served.prompt_tokens], tokens[served.prompt_tokens :]
            tokens = prompt + aborts.safe_script(script, served.output_tokens or 1, self._user_flags)
        if len(tokens) == served.prompt_tokens:
            return Reply(error="nothing is left of the reply", prompt_tokens=0, cached_tokens=0)
        body = self._prefill_body(tokens, turn_body) | {"n_predict": 1}
        if served.slot is not None:
            body |= self.slot_fields(served.slot)
        reply = Reply(extras=await client.json("/completion", body))
        count_from_timings(reply)
        if reply.prompt_tokens != len(tokens):
            reply.error = "the server refused the tokens"
        return reply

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


SPEAKER = LlamaCppSpeaker
