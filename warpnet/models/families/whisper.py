"""Whisper: an encoder over the spectrogram of 30 seconds, and a decoder like GPT-2's that also attends to it."""

from dataclasses import dataclass, replace

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.operands import Heads, Norm, Scores
from warpnet.core.ops.cross_attention import MAX_CROSS_HEAD_SIZE
from warpnet.core.ops.speech import FREQUENCIES, SAMPLE_RATE
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.decoder import require_room
from warpnet.models.layers import Embedding, Forward, Mlp, Projection, SelfAttention
from warpnet.models.layers.cross_attention import CrossAttention
from warpnet.models.settings import read_activation, read_heads
from warpnet.models.speech import AudioEncoder, SpeechNetwork
from warpnet.models.vit_style import Block as EncoderBlock

_EPS = 1e-5
_EMBEDDING, _LM_HEAD = "decoder.embed_tokens.weight", "proj_out.weight"


@dataclass(frozen=True)
class DecoderBlock:
    """It attends to the tokens so far, and then to the audio."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp
    cross_norm: Norm
    cross_attention: CrossAttention

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.attention(x, replace(forward, keep=None), pre_norm=self.attention_norm, residual=x)
        x = self.cross_attention(x, forward, pre_norm=self.cross_norm, residual=x)
        return self.mlp(x, pre_norm=self.mlp_norm, residual=x)


def whisper(build: Builder) -> SpeechNetwork:
    """Every size of Whisper, and its distilled forms."""
    config, weights = build.config, build.weights
    classes = config.texts("architectures")
    if classes and not {"WhisperForConditionalGeneration", "WhisperModel"} & set(classes):
        raise config.unsupported("architectures", "it runs WhisperForConditionalGeneration, which transcribes")
    width, heads = config.integer("d_model"), _heads(build, "decoder")
    vocab_size, max_tokens = config.integer("vocab_size", 51865), config.integer("max_target_positions", 448)
    names = [f"decoder.layers.{index}" for index in range(config.integer("decoder_layers", 4))]
    tied = config.flag("tie_word_embeddings", True) and (_LM_HEAD not in weights or weights.equal(_EMBEDDING, _LM_HEAD))
    if tied:
        weights.ignore(_LM_HEAD)
    require_room(build)

    def block(layer: int, name: str) -> DecoderBlock:
        queries, out = (_linear(build, f"{name}.encoder_attn.{part}_proj", width, width) for part in ("q", "out"))
        return DecoderBlock(
            *_sublayers(build, name, "decoder"),
            build.layer_norm(f"{name}.encoder_attn_layer_norm", width, _EPS),
            CrossAttention(layer, queries, out),
        )

    tokens = build.tensor(_EMBEDDING, vocab_size, width)
    final_norm = build.layer_norm("decoder.layer_norm", width, _EPS)
    keys_and_values = tuple(_joined(build, f"{name}.encoder_attn", "kv", width) for name in names)
    return SpeechNetwork(
        encoder=_encoder(build, width, heads, keys_and_values),
        embedding=Embedding(tokens, build.tensor("decoder.embed_positions.weight", max_tokens, width), dtype="float32"),
        blocks=tuple(block(layer, name) for layer, name in enumerate(names)),
        final_norm=final_norm,
        hidden_norm=final_norm,
        lm_head=Projection(tokens if tied else build.tensor(_LM_HEAD, vocab_size, width)),
        causal=True,
        max_tokens=max_tokens,
    )


def mel_filters(bands: int) -> Array:
    """Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bands + 2)
    corners = np.where(mels < 15, mels / 15, np.exp((mels - 15) * step)) * 1000
    hertz = np.linspace(0, SAMPLE_RATE / 2, FREQUENCIES)
    triangles = [np.interp(hertz, corners[band : band + 3], (0, 1, 0)) for band in range(bands)]
    filters: Array = np.stack(triangles, 1) * 2 / (corners[2:] - corners[:-2])
    return filters


def _encoder(build: Builder, width: int, heads: Heads, keys_and_values: tuple[Projection, ...]) -> AudioEncoder:
    config = build.config
    bands, layers = config.integer("num_mel_bins", 80), config.integer("encoder_layers", 4)

    def convolution(name: str, channels: int) -> tuple[Tensor, Tensor]:
        stored = build.weights.take(f"{name}.weight", (width, channels, 3))
        return build.upload(f"{name}.weight", stored.swapaxes(1, 2)[:, None]), build.tensor(f"{name}.bias", width)

    return AudioEncoder(
        convolutions=(convolution("encoder.conv1", bands), convolution("encoder.conv2", width)),
        filters=build.float32.upload("the mel filters", mel_filters(bands)),
        positions=build.tensor("encoder.embed_positions.weight", config.integer("max_source_positions", 1500), width),
        blocks=tuple(EncoderBlock(*_sublayers(build, f"encoder.layers.{index}", "encoder")) for index in range(layers)),
        final_norm=build.layer_norm("encoder.layer_norm", width, _EPS),
        heads=heads,
        keys_and_values=keys_and_values,
    )


def _heads(build: Builder, side: str) -> Heads:
    heads = read_heads(build.config, "d_model", key := f"{side}_attention_heads")
    if key not in build.config or heads.size > MAX_CROSS_HEAD_SIZE:
        raise build.config.unsupported(key, f"set it so that heads are at most {MAX_CROSS_HEAD_SIZE} wide")
    return heads


def _sublayers(build: Builder, name: str, side: str) -> tuple[Norm, SelfAttention, Norm, Mlp]:
    """What the blocks of both sides have."""
    config = build.config
    width, inner = config.integer("d_model"), config.integer(f"{side}_ffn_dim", 1536)
    qkv = _joined(build, f"{name}.self_attn", "qkv", width)
    out = _linear(build, f"{name}.self_attn.out_proj", width, width)
    up = _linear(build, f"{name}.fc1", inner, width, read_activation(config, "activation_function"))
    return (
        build.layer_norm(f"{name}.self_attn_layer_norm", width, _EPS),
        SelfAttention(_heads(build, side), qkv, out, Scores(causal=side == "decoder")),
        build.layer_norm(f"{name}.final_layer_norm", width, _EPS),
        Mlp(up, _linear(build, f"{name}.fc2", width, inner)),
    )


def _linear(build: Builder, name: str, rows: int, columns: int, activation: str | None = None) -> Projection:
    return build.linear({name: rows}, columns, bias=True, activation=activation)


def _joined(build: Builder, name: str, parts: str, width: int) -> Projection:
    """One projection to some of the queries, keys and values. The keys have no bias."""
    weight = build.matrix({f"{name}.{part}_proj.weight": (width, width) for part in parts})
    biases = [
        np.zeros(width) if part == "k" else build.weights.take(f"{name}.{part}_proj.bias", (width,)) for part in parts
    ]
    return Projection(weight, build.upload(f"{name}.v_proj.bias", np.concatenate(biases)))
