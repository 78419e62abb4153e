"""Builds an encoder whose matrices are quantised as they are read, but for its embeddings and heads.

FP8 leaves the last block too. No later block averages its errors, and in MiniLM they would be over a third of all.
"""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from warpnet.core.backend import Backend
from warpnet.core.operands import Matrix, Quantized, WeightFormat
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models import Network
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.models.sources import Wanted, WeightSource, WrappingSource, is_wide

_BLOCK_MATRICES = 8  # more than a block has


def build_encoder(plain: Builder, format: WeightFormat) -> Network:
    """The network, in a format that needs no calibration."""
    name = plain.config.text("model_type")
    on_gpu = _is_gpu(plain.source.backend)
    if format.name != (usable := "fp8" if on_gpu else "int8"):
        raise UnsupportedError(
            f"{name} is an encoder, which takes quantize={format.name!r} only on {'the CPU' if on_gpu else 'a GPU'}; "
            f"use {usable!r}, or leave quantize out"
        )
    source = _EncoderSource(plain.source, format)
    network = build_network(replace(plain, source=source))
    if not source.originals:
        raise UnsupportedError(f"{name} has no linear layers to quantise; leave quantize out")
    *blocks, last = network.blocks
    return replace(network, blocks=(*blocks, source.restored(last))) if blocks and on_gpu else network


def _is_gpu(backend: Backend) -> bool:
    return not backend.traits.shares_host_memory


class _EncoderSource(WrappingSource):
    format: WeightFormat

    def __init__(self, inner: WeightSource, format: WeightFormat) -> None:
        super().__init__(inner)
        self.format = format
        self.originals: dict[Tensor, Tensor] = {}  # by the data of each quantised matrix

    def matrix(self, wanted: Wanted) -> Matrix:
        return self.reworked(self.inner.tensor(wanted))

    def reworked(self, values: Tensor) -> Matrix:
        data = Quantize(values, self.format).run()
        self.originals = dict(list(self.originals.items())[-_BLOCK_MATRICES:]) | {data: values}
        return Quantized(data, values.shape, self.format, values.dtype, input_bits=8 if is_wide(values.shape) else None)

    def restored(self, layer: Any) -> Any:
        """`layer`, which was read last, with its original matrices."""
        if isinstance(layer, Quantized):
            return self.originals.get(layer.data, layer)
        if not is_dataclass(layer) or isinstance(layer, type):
            return layer
        return replace(layer, **{field.name: self.restored(getattr(layer, field.name)) for field in fields(layer)})
