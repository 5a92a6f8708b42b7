"""Sends requests to vLLM."""

import asyncio

from prefixbench.core.messages import Json
from prefixbench.core.requests import Reply, Request
from prefixbench.engines import metrics
from prefixbench.engines.command import flags
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker, prompt_fields, seconds
from prefixbench.models.served_kind import kind_on_vllm
from prefixbench.wire.client import Client


def _capacity_tokens(sizes: dict[str, int]) -> int | None:
    """vLLM keeps one block to itself. A hybrid model takes several blocks for the same tokens, and holds fewer."""
    block_tokens, blocks = sizes.get("block_size"), sizes.get("num_gpu_blocks")
    if not block_tokens or not blocks:
        return None
    pool_tokens = (blocks - 1) * block_tokens
    return min(pool_tokens, sizes.get("kv_cache_size_tokens") or pool_tokens)


def _with_reasoning_renamed(message: Json) -> Json:
    """The chat route reads `reasoning_content` as `reasoning`, but /tokenize would leave it out of the prompt."""
    if message.get("reasoning") is None and message.get("reasoning_content") is not None:
        return {**message, "reasoning": message["reasoning_content"]}
    return message


class VllmSpeaker(Speaker):
    _parses_tool_calls = True

    def adapt(self, refusal: str) -> str | None:
        if "--enable-auto-tool-choice" in refusal and self._parses_tool_calls:
            self._parses_tool_calls = False
            return (
                "The server has no tool parser, so requests say tool_choice: none, which leaves the tools in the "
                "prompt. An agent needs --enable-auto-tool-choice and --tool-call-parser."
            )
        return super().adapt(refusal)

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        samples = metrics.parse(await client.call("/metrics"))
        cache = next((sample.labels for sample in samples if sample.name == "vllm:cache_config_info"), {})
        sizes = {key: int(value) for key, value in cache.items() if value.isdigit()}
        return Resolved(
            version=(await client.json("/version")).get("version"),
            context=listing.get("max_model_len"),
            block_tokens=sizes.get("cache_hit_alignment_tokens") or sizes.get("block_size"),
            cache_tokens=_capacity_tokens(sizes),
            caching=cache["enable_prefix_caching"] == "True" if "enable_prefix_caching" in cache else None,
            kind=kind_on_vllm(cache),
            flags=flags(prefix_cache_retention_interval=cache.get("prefix_cache_retention_interval")),
        )

    async def flush(self, client: Client) -> bool:
        # The answer is 200 with success false while any block is still held.
        for _ in range(50):
            answer = await client.call("/reset_prefix_cache?reset_external=true", {})
            if not isinstance(answer, dict) or answer.get("success"):
                return answer is not None
            await asyncio.sleep(0.1)
        return False

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if request.tools and not self._parses_tool_calls:
            body["tool_choice"] = "none"
        if request.max_tokens > 1:
            body["return_token_ids"] = True  # a chunk for each token, even when the tool parser holds it back
        return body

    async def chat(self, client: Client, body: Json) -> Reply:
        reply = await client.chat(body)
        times = reply.extras.get("metrics") or {}
        reply.queue_s = seconds(times.get("queue_time_ms"))
        reply.prefill_s = seconds(times.get("time_to_first_token_ms"))
        reply.decode_s = seconds(times.get("generation_time_ms"))
        return reply

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        fields = prompt_fields(body) | {"messages": list(map(_with_reasoning_renamed, body["messages"]))}
        return (await client.json("/tokenize", fields)).get("tokens")


SPEAKER = VllmSpeaker
