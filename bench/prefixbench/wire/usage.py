"""Token counts, as servers spell them."""

from prefixbench.chat import Json


def read_usage(usage: Json) -> tuple[int | None, int | None, int | None]:
    """Prompt, cached and output tokens."""
    spellings = (
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        usage.get("cached_tokens"),
        usage.get("prompt_cache_hit_tokens"),
        usage.get("cache_read_input_tokens"),
    )
    cached = next((count for count in spellings if count is not None), None)
    return usage.get("prompt_tokens"), cached, usage.get("completion_tokens")
