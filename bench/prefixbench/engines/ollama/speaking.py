"""Asks Ollama for its settings."""

from prefixbench.core.messages import Json
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker
from prefixbench.models.served_kind import kind_on_ollama
from prefixbench.wire.client import Client


class OllamaSpeaker(Speaker):
    async def inspect(self, client: Client, listing: Json) -> Resolved:
        name = self.origin.served_name
        shown = await client.json("/api/show", {"model": name})
        # Only a loaded model has a context. A request with no prompt loads it, as the first chat would.
        await client.call("/api/generate", {"model": name, "stream": False})
        loaded = (await client.json("/api/ps")).get("models") or []
        contexts = [model.get("context_length") for model in loaded if model.get("name") in (name, f"{name}:latest")]
        return Resolved(
            version=(await client.json("/api/version")).get("version"),
            context=next(iter(contexts), None),
            precision=(shown.get("details") or {}).get("quantization_level"),
            kind=kind_on_ollama(shown),
        )


SPEAKER = OllamaSpeaker
