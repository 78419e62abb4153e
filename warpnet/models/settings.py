"""Reads the settings that several families share. Their defaults are transformers'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warpnet.checkpoint import Config
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Scores
from warpnet.models.layers import rope

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "tanh": "tanh",
}


def read_activation(config: Config, key: str, default: str = "gelu") -> str:
    """The op's name for the activation that transformers knows by this setting."""
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_heads(config: Config, width_key: str = "hidden_size", count_key: str = "num_attention_heads") -> Heads:
    """The attention heads, which share the hidden width equally."""
    width, count = config.integer(width_key, 768), config.integer(count_key, 12)
    if width % count:
        raise config.invalid(count_key, f"a divisor of {width_key}, {width}")
    if width // count > MAX_HEAD_SIZE:
        raise config.unsupported(count_key, f"heads would be {width // count} wide, and the limit is {MAX_HEAD_SIZE}")
    return Heads(count, count, width // count)


def read_encoder_rope(config: Config, heads: Heads, default_context: int, default_theta: float) -> rope.Rope:
    """The one set of rotary settings of an encoder."""
    if heads.size % 2:
        raise config.invalid("num_attention_heads", "such that heads have an even width, which rotation needs")
    require_values(config, {"head_dim": heads.size})
    context = config.integer("max_position_embeddings", default_context, maximum=rope.MAX_POSITIONS)
    found = rope.read(config, heads.size, context, default_theta, phi=False)
    if found.short_tokens:
        raise config.unsupported(config.alias("rope_scaling", "rope_parameters"), "only decoders take longrope")
    return found


def require_values(config: Config, values: Mapping[str, object]) -> None:
    """Refuse any of these settings that is there with another value."""
    for key, value in values.items():
        if key in config and config.values[key] != value:
            raise config.unsupported(key, f"this family, with its other settings, needs {value!r}")


def nullable(config: Config, key: str, default: int | None) -> int | None:
    """A setting whose null means none, unlike its absence."""
    if key in config:
        return config.integer(key)
    return None if key in config.values else default


def layer_type(config: Config, index: int, layers: int) -> str | None:
    """`FULL` or `SLIDING`, if the config lists its layers' types."""
    if "layer_types" not in config:
        return None
    kinds = config.texts("layer_types")
    if len(kinds) != layers or kinds[index] not in (FULL, SLIDING):
        raise config.invalid("layer_types", f"{FULL} or {SLIDING} for each of num_hidden_layers, {layers}")
    return kinds[index]


@dataclass(frozen=True)
class EncoderSettings:
    """What all of an encoder's blocks share."""

    heads: Heads
    intermediate_size: int
    activation: str
    eps: float

    @classmethod
    def read(cls, config: Config, default_activation: str = "gelu", default_eps: float = 1e-12) -> EncoderSettings:
        """Under the names that BERT gave them."""
        return cls(
            read_heads(config),
            config.integer("intermediate_size", 3072),
            read_activation(config, "hidden_act", default_activation),
            config.number("layer_norm_eps", default_eps),
        )

    @property
    def width(self) -> int:
        """Of a hidden state."""
        return self.heads.count * self.heads.size


class Defaults(NamedTuple):
    """What a family of decoders takes a missing setting to be. These are Llama's."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    max_position_embeddings: int = 2048
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    heads: int = 32
    layers: int = 32


class DecoderSettings:
    """The settings under the names that Llama gave them."""

    def __init__(self, config: Config, defaults: Defaults) -> None:
        self._config, self.defaults = config, defaults
        self.width = config.integer("hidden_size", defaults.hidden_size)
        self.intermediate_size = config.integer("intermediate_size", defaults.intermediate_size)
        self.heads = self._read_heads(defaults)
        self.layers = config.integer("num_hidden_layers", defaults.layers)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.eps = config.number("rms_norm_eps", defaults.rms_norm_eps)
        self.context = config.integer(
            "max_position_embeddings", defaults.max_position_embeddings, maximum=rope.MAX_POSITIONS
        )
        self.vocab_size = config.integer("vocab_size", defaults.vocab_size)

    def scores(self, window: int | None, max_tokens: int) -> Scores:
        """The mask of a layer whose `sliding_window` setting is `window`."""
        causal = self._config.flag("is_causal", True)
        if window is None or window >= max_tokens:
            return Scores(causal=causal)
        return Scores(causal=causal, window=window if causal else window + 1)  # else the setting is inclusive

    def is_sliding(self, index: int, window: int | None) -> bool | None:
        """Whether `layer_types` gives this layer the `window`; None without that setting."""
        kind = layer_type(self._config, index, self.layers)
        if kind == SLIDING and window is None:
            raise self._config.invalid("layer_types", f"free of {SLIDING} while no sliding window is in use")
        return None if kind is None else kind == SLIDING

    def window_of_all_layers(self, default: int | None) -> int | None:
        """The `sliding_window` of a family that has one in every layer or in none."""
        window = nullable(self._config, "sliding_window", default)
        for index in range(self.layers if "layer_types" in self._config else 0):
            if self.is_sliding(index, window) is False and window:
                raise self._config.unsupported("layer_types", "this family's sliding window applies to every layer")
        return window

    def _read_heads(self, defaults: Defaults) -> Heads:
        config = self._config
        count = config.integer("num_attention_heads", defaults.heads)
        kv_count = nullable(config, "num_key_value_heads", defaults.num_key_value_heads) or count
        if count % kv_count:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {count}")
        size = config.integer("head_dim") if "head_dim" in config else defaults.head_dim or self.width // count
        key = "head_dim" if "head_dim" in config else "num_attention_heads"
        if size > MAX_HEAD_SIZE:
            raise config.unsupported(key, f"heads would be {size} wide, and the limit is {MAX_HEAD_SIZE}")
        if size % 2 or not size:
            raise config.invalid(key, "such that heads have an even width, which rotation needs")
        return Heads(count, kv_count, size)
