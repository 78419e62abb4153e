"""Fits a decoder's quantised matrices to their inputs on some text.

It records the network's forward pass and runs it op by op, so it needs to know no block. Each `Linear` is given its
original weight for that one call, so only one matrix at a time is ever held unquantised.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import numpy as np

from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.batch import pack, unpack
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Quantized, Sequences
from warpnet.core.ops.experts import Experts
from warpnet.core.program import evaluate, record
from warpnet.core.sampling import Sampling
from warpnet.core.tensor import Tensor
from warpnet.engine import Engine, Request
from warpnet.errors import NumericError
from warpnet.models import DecoderNetwork
from warpnet.quantize.experts import hidden_importance
from warpnet.quantize.sources import QuantizingSource

Passages = Callable[[], Sequence[Sequence[int]]]
"""Gives the token ids of some texts, or nothing if there is no tokenizer."""

_PASSAGE_TOKENS = 320
_GENERATED_SEQUENCES, _GENERATED_TOKENS = 32, 64
_FLOOR = 0.01  # of the mean importance: a channel that is small on this text may be large on another


def calibrate(network: DecoderNetwork, source: QuantizingSource, passages: Passages) -> Array | None:
    """Fit every matrix that `source` deferred. Returns the LM head's correction, if it `needs_correction`."""
    if not source.format.calibrated:
        _fit_blindly(source, final=True)
        if not needs_correction(network):
            return None
    most = min(_PASSAGE_TOKENS, network.max_tokens)
    sequences = [[token for token in ids if token < network.vocab_size][:most] for ids in passages()]
    sequences = list(filter(None, sequences)) or _generated(network, source)
    if source.format.calibrated:
        _encode(network, source.backend, sequences, partial(_observe, source))
    return _correction(network, source, sequences[:2]) if needs_correction(network) else None


def needs_correction(network: DecoderNetwork) -> bool:
    """Whether what rounding takes from the logits of the mean hidden state should be added back, as a bias.

    After a layer norm such as GPT-2's, a few channels are hundreds of times the others at every token, and they magnify
    the LM head's rounding.
    """
    return network.lm_head is not None and network.hidden_norm.kind == "layer"


def _fit_blindly(source: QuantizingSource, *, final: bool = False) -> None:
    for matrix in source.deferred:
        source.fit(matrix, source.originals[matrix].read())
        if final:
            source.finish(matrix)


def _encode(
    network: DecoderNetwork, backend: Backend, sequences: list[list[int]], run: Callable[[ops.Op], Sequence[Tensor]]
) -> Tensor:
    ids, lengths = np.concatenate(sequences), list(map(len, sequences))
    capacity, packed = pack(ids, lengths, padded=False, positions=network.positions(ids, lengths))
    program = record(lambda batch: [network.encode(unpack(capacity, batch))], backend, [(packed.shape, "int32")])
    return evaluate(program, [backend.upload(packed)], run)[0]


def _observe(source: QuantizingSource, op: ops.Op) -> Sequence[Tensor]:
    """Run `op`. Its quantised weights are first fitted to their inputs, and it then runs with the originals."""
    if isinstance(op, ops.Linear) and isinstance(op.weight, Quantized):
        op = replace(op, weight=_fit(source, op.weight, _mean_squares(op)))
    elif isinstance(op, Experts) and isinstance(op.up, Quantized) and isinstance(op.down, Quantized):
        up = _fit(source, op.up, _mean_squares(op))
        op = replace(op, up=up, down=_fit(source, op.down, hidden_importance(op, up)))
    return op.run_all()


def _fit(source: QuantizingSource, matrix: Quantized, importance: Array) -> Tensor:
    """Returns the original values."""
    original = source.originals[matrix]
    if not np.isfinite(importance).all():
        raise _not_finite(f"the input of {original.name!r:.200} is", matrix.dtype, "the weights before it")
    values = original.read()
    source.fit(matrix, values, importance + _FLOOR)
    source.finish(matrix)
    return values


def _mean_squares(op: ops.Linear | Experts) -> Array:
    """The mean square of each column that the weight multiplies.

    Each token counts alike: a few have inputs thousands of times the others', and would otherwise decide alone.
    """
    x = op.x.to(dtype="float32")
    if norm := op.pre_norm:
        gain, shift = (None if vector is None else vector.to(dtype="float32") for vector in (norm.weight, norm.bias))
        x = ops.Normalize(x, replace(norm, weight=gain, bias=shift)).run()
    unit = ops.Normalize(x, Norm("rms", 1e-20)).run()
    squares: Array = ops.Pool(unit * unit, Sequences(1), ("mean",)).run().numpy()[0]
    return squares


def _correction(network: DecoderNetwork, source: QuantizingSource, sequences: list[list[int]]) -> Array:
    head = network.lm_head and network.lm_head.weight
    assert isinstance(head, Quantized)
    hidden = _encode(network, source.backend, sequences, ops.Op.run_all)
    mean = ops.Pool(hidden, Sequences(1), ("mean",)).run().to(dtype=head.dtype)
    weights = source.originals[head].read(), head
    exact, rough = (ops.Linear(mean, weight, dtype="float32").run().numpy()[0] for weight in weights)
    if not np.isfinite([exact, rough]).all():
        raise _not_finite("the logits are", head.dtype, "the weights")
    correction: Array = exact - rough
    return correction


def _not_finite(subject: str, dtype: str, suspects: str) -> NumericError:
    cure = f"use a dtype with a wider range, or check {suspects}"
    return NumericError(f"while calibrating, {subject} not finite in {dtype}; {cure}")


def _generated(network: DecoderNetwork, source: QuantizingSource) -> list[list[int]]:
    """Tokens that a roughly quantised network samples; random ones for an uncalibrated format or with no LM head."""
    length = min(_GENERATED_TOKENS, network.max_tokens)
    random = np.random.default_rng(0).integers(network.vocab_size, size=(_GENERATED_SEQUENCES, length))
    sequences: list[list[int]] = random.tolist()
    if network.lm_head is None or not source.format.calibrated or length == 1:
        return sequences
    _fit_blindly(source)
    engine, done = Engine(network, source.backend), SimpleQueue[Request]()
    requests = [
        Request(ids[:1], length, Sampling(1.0, seed=seed), frozenset(), done.put) for seed, ids in enumerate(sequences)
    ]
    try:
        engine.submit(requests)
        for _ in requests:
            # Calibration itself will say where values stop being finite.
            if (error := done.get().error) is not None and not isinstance(error, NumericError):
                raise error
    finally:
        engine.close()
    return [request.tokens for request in requests]
