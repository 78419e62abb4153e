"""Quantises a decoder block by block, so that only one matrix at a time is ever held unquantised."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.batch import Batch, pack, unpack
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Sequences
from warpnet.core.paging import PAGE_TOKENS, Cache, StepCapacity
from warpnet.core.step import Entry, Sampling, pack_step, unpack_step
from warpnet.core.tensor import Tensor
from warpnet.errors import NumericError
from warpnet.models.builder import Builder
from warpnet.models.decoder import DecoderNetwork, add_to_stream, read_stream
from warpnet.models.layers import Projection
from warpnet.models.quantizing import PackedBuilder, QuantizingBuilder, Unread

Passages = Callable[[], Sequence[Sequence[int]]]
"""Gives the token ids of some texts, or nothing if there is no tokenizer."""

_CORRECTION = "lm_head.correction"
_PASSAGE_TOKENS = 320
_GENERATED_SEQUENCES = 32  # of one page each
_FLOOR = 0.01  # of the mean importance: a channel that the text left quiet may not always be


def complete(network: DecoderNetwork, build: PackedBuilder, passages: Passages) -> DecoderNetwork:
    """What `build` gave, ready to run: with any `Unread` matrices quantised, and its head corrected if need be."""
    corrects = network.has_head and network.final_norm.kind == "layer"
    if not isinstance(build, QuantizingBuilder):
        return replace(network, head_correction=build.tensor(_CORRECTION, network.vocab_size)) if corrects else network
    if not build.format.calibrated and not corrects:
        return _uncalibrated(network)
    most = min(_PASSAGE_TOKENS, network.max_tokens)
    sequences = [[token for token in ids if token < network.vocab_size][:most] for ids in passages()]
    sequences = list(filter(None, sequences)) or _generated(network, build)
    network = _uncalibrated(network) if not build.format.calibrated else _calibrated(network, build.backend, sequences)
    return _corrected(network, build, sequences[:2]) if corrects else network


def _corrected(network: DecoderNetwork, build: QuantizingBuilder, sequences: list[list[int]]) -> DecoderNetwork:
    """`network` with what its head's rounding takes from the logits of the mean hidden state added back.

    A few channels of GPT-2's last state are hundreds of times the others at every token, and magnify that rounding.
    """
    assert network.vocabulary_head
    hidden = network.encode(_batch(network, build.backend, sequences))
    mean = ops.Pool(hidden, Sequences(1), ("mean",)).run().to(dtype=build.dtype)
    heads = Builder.joined(build, build.tables[-1]), network.vocabulary_head
    exact, rough = (ops.Linear(mean, head, dtype="float32").run().numpy()[0] for head in heads)
    if not np.isfinite([exact, rough]).all():
        raise NumericError(
            f"while calibrating, the logits are not finite in {build.dtype}; "
            "use a dtype with a wider range, or check the weights"
        )
    correction = build.stored[_CORRECTION] = exact - rough
    return replace(network, head_correction=build.upload(_CORRECTION, correction))


def _batch(network: DecoderNetwork, backend: Backend, sequences: list[list[int]]) -> Batch:
    ids, lengths = np.concatenate(sequences), list(map(len, sequences))
    capacity, packed = pack(ids, lengths, padded=False, positions=network.positions(ids, lengths))
    return unpack(capacity, backend.upload(packed))


def _uncalibrated(network: DecoderNetwork) -> DecoderNetwork:
    def layer(unread: Projection) -> Projection:
        weight = cast(Unread, unread.weight)
        return replace(unread, weight=weight.quantized(weight.read()))

    blocks = (
        replace(block, qkv=layer(block.qkv), out=layer(block.out), up=layer(block.up), down=layer(block.down))
        for block in network.blocks
    )
    return replace(network, blocks=tuple(blocks))


def _calibrated(network: DecoderNetwork, backend: Backend, sequences: list[list[int]]) -> DecoderNetwork:
    batch = _batch(network, backend, sequences)
    stream, blocks = network.embed(batch.ids, batch.positions), []
    for block in network.blocks:
        qkv, x = _reading(block.qkv, stream, block.attention_norm)
        out, stream = _adding(block.out, stream, network.attend(block, batch.positions, batch.sequences, x))
        up, x = _reading(block.up, stream, block.mlp_norm)
        down, stream = _adding(block.down, stream, x)
        blocks.append(replace(block, qkv=qkv, out=out, up=up, down=down))
    return replace(network, blocks=tuple(blocks))


def _reading(layer: Projection, stream: Tensor, norm: Norm) -> tuple[Projection, Tensor]:
    """The quantised layer, and what the exact one makes of the stream."""
    gain, shift = (vector and vector.to(dtype="float32") for vector in (norm.weight, norm.bias))
    exact, fitted = _fit(layer, ops.Normalize(stream, Norm(norm.kind, norm.eps, gain, shift)).run())
    return fitted, read_stream(stream, norm, exact)


def _adding(layer: Projection, stream: Tensor, x: Tensor) -> tuple[Projection, Tensor]:
    """The quantised layer, and the stream after the exact one."""
    exact, fitted = _fit(layer, x.to(dtype="float32"))
    return fitted, add_to_stream(stream, exact, x)


def _fit(layer: Projection, x: Tensor) -> tuple[Projection, Projection]:
    """The layer with its exact weight, and with one fitted to the input `x`.

    Each token counts alike: a few have inputs thousands of times the others', and would otherwise decide alone.
    """
    weight, unit = cast(Unread, layer.weight), ops.Normalize(x, Norm("rms", 1e-20)).run()
    squares: Array = ops.Pool(unit * unit, Sequences(1), ("mean",)).run().numpy()[0]
    if not np.isfinite(squares).all():
        raise NumericError(
            f"while calibrating, the input of {weight.name!r} is not finite in {weight.dtype}; "
            "use a dtype with a wider range, or check the weights before it"
        )
    values = weight.read()
    return replace(layer, weight=values), replace(layer, weight=weight.quantized(values, squares + _FLOOR))


def _generated(network: DecoderNetwork, build: QuantizingBuilder) -> list[list[int]]:
    """What a rough 4-bit copy samples after random first tokens. For 8 bits or with no head, all are random."""
    backend, count, length = build.backend, _GENERATED_SEQUENCES, min(PAGE_TOKENS, network.max_tokens)
    ids = np.random.default_rng(0).integers(network.vocab_size, size=(count, length))
    if network.has_head and build.format.calibrated:
        rough, offset = _uncalibrated(network), network.position_offset(length)
        stored = backend.reserve((count, network.layers, 2, PAGE_TOKENS, network.heads.widths[1]), build.dtype)
        stored.commit(stored.tensor.nbytes)
        cache = Cache(
            stored.tensor, *(backend.upload(np.zeros(shape, np.int32)) for shape in ((count, PAGE_TOKENS), count))
        )

        def step(capacity: StepCapacity, packed: Tensor) -> Tensor:
            tokens, positions, histories = unpack_step(capacity, packed)
            return rough.step(tokens, positions, cache, histories)

        runner = backend.runner(step, ordered=True)
        for place in range(1, length):
            latest = enumerate(ids[:, place - 1].tolist())
            entries = [Entry([token], place, [row], row, Sampling(1.0, seed=row), offset) for row, token in latest]
            ids[:, place] = (
                runner.submit(*pack_step(entries, padded=backend.replays_graphs), rows=count).result().clip(0)
            )
    sequences: list[list[int]] = ids.tolist()
    return sequences
