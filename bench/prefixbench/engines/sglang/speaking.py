"""Sends requests to SGLang."""

from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.engines.command import flags
from prefixbench.engines.origin import Launched
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.sglang import settings
from prefixbench.engines.speaking import Speaker, prompt_fields
from prefixbench.models.served_kind import kind_on_sglang
from prefixbench.models.shape import Kind
from prefixbench.wire.client import Client

STATE_SETTINGS = ("hybrid_cache_checkpoints_level", "disable_hybrid_swa_memory", "chunked_prefill_size")


class SglangSpeaker(Speaker):
    async def inspect(self, client: Client, listing: Json) -> Resolved:
        info = await client.json("/server_info")
        limits = (listing.get("max_model_len"), info.get("max_total_num_tokens"))  # a small pool caps requests too
        kind = kind_on_sglang(info)
        is_known_plain = kind is Kind.PLAIN
        if isinstance(self.origin, Launched):
            is_known_plain = not self.origin.setup.model.needs_checkpoints
        self.least_output_tokens = settings.least_output_tokens(is_known_plain)
        return Resolved(
            version=info.get("version"),
            context=min(filter(None, limits), default=None),
            block_tokens=info.get("page_size"),
            cache_tokens=info.get("max_total_num_tokens"),
            slots=info.get("max_running_requests"),
            caching=not info["disable_radix_cache"] if "disable_radix_cache" in info else None,
            precision=info.get("quantization") or info.get("dtype"),
            kind=kind,
            flags=flags(**{name: info.get(name) for name in STATE_SETTINGS}),
        )

    async def flush(self, client: Client) -> bool:
        return await client.call("/flush_cache?timeout=10", {}) is not None

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if body["max_tokens"] > 1:
            body["logprobs"] = True  # a chunk for each token, even when the tool parser holds it back
        return body

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        return (await client.json("/tokenize", prompt_fields(body))).get("tokens")


SPEAKER = SglangSpeaker
