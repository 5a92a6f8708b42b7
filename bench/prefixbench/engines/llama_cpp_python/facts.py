"""What is known of llama-cpp-python without starting it."""

from prefixbench.engines.facts import Facts, Fixes
from prefixbench.models.dialects import Dialect

FACTS = Facts(
    name="llama-cpp-python",
    owner="me",
    settings=("quantization",),
    reads_gguf=True,
    dialect=Dialect(parses_arguments=False, reads_reasoning_key=False, rebuilds_tools=False),
    may_truncate=False,
    output_margin_tokens=1,
    obeys_salt=False,
    fixes=Fixes(
        counts="its counts are only in its log, so let prefixbench launch it",
        checkpoints="use llama.cpp's own server, which saves checkpoints",
        slots="This server has one slot: raise --cache_size with --cache on, or use llama.cpp with more slots.",
    ),
)
