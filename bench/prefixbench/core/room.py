"""Refuses a request that is longer than the context."""

from prefixbench.core.errors import UserError


def require_room(arm: str, needed_tokens: int, context: int) -> None:
    if needed_tokens > context:
        raise UserError(
            f"The longest request of {arm} needs {needed_tokens:,} tokens, but the context is {context:,}: "
            "raise server.context, or shorten the workload."
        )
