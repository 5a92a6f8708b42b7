"""The facts about a model that decide how it caches and how much memory it takes."""

from dataclasses import dataclass
from enum import StrEnum

# What a reader of shapes raises when a value is missing, or has a senseless size or type.
SHAPE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Kind(StrEnum):
    PLAIN = "plain"  # every layer keeps every token, so any prefix can be reused
    WINDOW = "window"  # some layers keep only the latest tokens
    RECURRENT = "recurrent"  # some layers keep only a state


@dataclass(frozen=True)
class ModelShape:
    """Layers that keep nothing of their own, such as feed-forward layers and those that share a cache, do not count."""

    full_layers: int
    full_values_per_token: int  # in one layer: the keys and values of all heads, or MLA's compressed form
    window_layers: int = 0
    window_values_per_token: int = 0  # in one layer
    window_tokens: int = 0
    recurrent_layers: int = 0
    layer_state_bytes: int = 0  # of one recurrent layer
    context_tokens: int | None = None
    parameters: int | None = None  # an estimate for a config.json, without any vision or audio part
    weight_bytes: int | None = None
    layer_16_bit_state_bytes: int = 0  # the part of `layer_state_bytes` that holds a convolution's inputs in 16 bits
    asks_for_32_bit_state: bool = True  # else vLLM on a GPU keeps the rest in 16 bits too

    @property
    def kind(self) -> Kind:
        if self.recurrent_layers:
            return Kind.RECURRENT
        return Kind.WINDOW if self.window_layers else Kind.PLAIN

    @property
    def state_bytes(self) -> int:
        """The size of one saved recurrent state, over all layers."""
        return self.recurrent_layers * self.layer_state_bytes

    def full_bytes_per_token(self, value_bytes: int) -> int:
        return self.full_layers * self.full_values_per_token * value_bytes

    def window_bytes_per_token(self, value_bytes: int) -> int:
        return self.window_layers * self.window_values_per_token * value_bytes

    def kv_bytes_per_token(self, value_bytes: int) -> int:
        """Gives the cost of a token while every attention layer keeps it. It is at least 1, so it can divide."""
        return max(1, self.full_bytes_per_token(value_bytes) + self.window_bytes_per_token(value_bytes))
