"""What is known of any other server without starting it."""

from prefixbench.engines.facts import Facts

FACTS = Facts(
    name="openai",
)
