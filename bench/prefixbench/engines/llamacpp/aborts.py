"""Keeps clear of an abort in b9222: a recurrent model's prompt ends just where the slot or a checkpoint does."""

from prefixbench.caches.checkpoints import LAST_TOKENS, Checkpoints
from prefixbench.core.prefix import Tokens
from prefixbench.engines.user_flags import UserFlags


def least_output_tokens(is_known_plain: bool) -> int:
    """One output token would leave just the prompt in the slot, and the same prompt may come again."""
    return 1 if is_known_plain else 2


def safe_script(script: Tokens, output_tokens: int, user_flags: UserFlags) -> Tokens:
    """Shortens a reply until it is not as long as what the model wrote, and puts no checkpoint at its prompt's end."""
    batch_tokens = user_flags.whole(Checkpoints.micro_batch_tokens, "--ubatch-size", "-ub", least=1)
    unsafe_lengths = {output_tokens - 1, LAST_TOKENS, LAST_TOKENS + batch_tokens}
    while script and len(script) in unsafe_lengths:
        script = script[:-1]
    return script
