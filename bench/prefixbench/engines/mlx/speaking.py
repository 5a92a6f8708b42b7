"""Sends requests to mlx-lm's server."""

from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.engines.origin import Launched
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker
from prefixbench.wire.client import Client


class MlxSpeaker(Speaker):
    async def inspect(self, client: Client, listing: Json) -> Resolved:
        return Resolved(block_tokens=1)

    def body(self, request: Request) -> Json:
        body = super().body(request)
        if isinstance(self.origin, Launched) and request.fixed_length and request.max_tokens > 1:
            model = self.origin.setup.model
            ends = model.read("generation_config.json").get("eos_token_id") or model.config["eos_token_id"]
            body["logit_bias"] = {str(token): -1000 for token in (ends if isinstance(ends, list) else [ends])}
        return body


SPEAKER = MlxSpeaker
