"""What is known of mlx-lm without starting it."""

from prefixbench.engines.facts import Facts, Fixes
from prefixbench.models.dialects import Dialect

FACTS = Facts(
    name="mlx",
    served_name="default_model",  # it would try to load any other name
    settings=("slots",),
    ranked_on_cpu=False,
    dialect=Dialect(part_separator="", reads_reasoning_key=False, rebuilds_tools=False, uses_transformers=True),
    may_truncate=False,
    obeys_salt=False,
    fixes=Fixes(
        counts="use a newer mlx-lm",
        checkpoints="keep more whole prompts with a larger --prompt-cache-size",
        slots="Raise --prompt-cache-size and --prompt-cache-bytes, which set the cache's slots and RAM.",
    ),
)
