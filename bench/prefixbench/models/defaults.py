"""The models that a GPU or a Mac gets by default. Their sizes are written here, so that none is fetched in vain."""

from dataclasses import dataclass, replace

from prefixbench.models.shape import ModelShape

CONTEXT_TOKENS = 32_768  # each of them holds this many
GIB = 2**30
# What the hungriest engine needs beside the weights and one context, with a little left for a desktop.
SPARE_BYTES = int(3.5 * GIB)
GGUF_SPARE_BYTES = int(2.5 * GIB)


@dataclass(frozen=True)
class DefaultModel:
    name: str
    is_gguf: bool
    shape: ModelShape
    original: str  # the repository that has its tokenizer and template in small files


def _forms(name: str, gguf_name: str, layers: int, values_per_token: int, parameters: int) -> list[DefaultModel]:
    """Gives a model in 16 bits, and as a Q8_0 file, which takes 34 bytes for 32 weights."""
    shape = ModelShape(layers, values_per_token, parameters=parameters)
    return [
        DefaultModel(name, False, replace(shape, weight_bytes=2 * parameters), name),
        DefaultModel(gguf_name, True, replace(shape, weight_bytes=parameters * 34 // 32), name),
    ]


# The largest comes first. All are Apache-2.0, have plain attention and a native tool template, and do not reason.
DEFAULT_MODELS = [
    *_forms("Qwen/Qwen3-4B-Instruct-2507", "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q8_0", 36, 2048, 4_022_000_000),
    *_forms("Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q8_0", 28, 512, 1_544_000_000),
    *_forms("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0", 24, 256, 494_000_000),
]


def largest_fitting(is_gguf: bool, memory_bytes: int | None) -> DefaultModel:
    """Gives the largest model that fits with one whole context, or else the smallest.

    Neither the engine nor its settings count, so that the arms of a sweep all get the same model.
    """
    candidates = [model for model in DEFAULT_MODELS if model.is_gguf == is_gguf]
    spare_bytes = GGUF_SPARE_BYTES if is_gguf else SPARE_BYTES
    for model in candidates:
        needed_bytes = (model.shape.weight_bytes or 0) + CONTEXT_TOKENS * model.shape.kv_bytes_per_token(2)
        if memory_bytes is None or needed_bytes + spare_bytes <= memory_bytes:
            return model
    return candidates[-1]


def known_shape(name: str) -> ModelShape | None:
    return next((model.shape for model in DEFAULT_MODELS if model.name == name), None)


def original_of(name: str) -> str:
    """Names the model that a default GGUF file was made from. Any other name stays as it is."""
    return next((model.original for model in DEFAULT_MODELS if model.name == name), name)
