"""What is known of Ollama without starting it."""

from prefixbench.engines.facts import Facts, Fixes

FACTS = Facts(
    name="ollama",
    greeting="Ollama is running",
    obeys_salt=False,
    drops_messages=True,
    fixes=Fixes(
        counts="try an Ollama newer than 0.24, which has no setting for them",
        context="raise OLLAMA_CONTEXT_LENGTH, or num_ctx in the Modelfile",
        tools="use a model whose TEMPLATE renders .Tools",
        checkpoints="use llama.cpp's own server, where --ctx-checkpoints sets how many states are kept",
        slots="Raise OLLAMA_NUM_PARALLEL, so that each conversation has a slot of its own.",
    ),
)
