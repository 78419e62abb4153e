"""Builds an encoder whose blocks' matrices are quantised as they are read. Embeddings and heads are not."""

from dataclasses import replace

from warpnet.core.backend import Backend
from warpnet.core.operands import Matrix, Quantized, WeightFormat
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models import Network
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.models.sources import Wanted, WeightSource, WrappingSource


def build_encoder(plain: Builder, format: WeightFormat) -> Network:
    """The network, in a format that needs no calibration."""
    name = plain.config.text("model_type")
    if not _is_gpu(plain.source.backend):
        raise UnsupportedError(f"{name} is an encoder, which takes quantize='fp8' only on a GPU; leave quantize out")
    source = _EncoderSource(plain.source, format)
    network = build_network(replace(plain, source=source))
    if not source.used:
        raise UnsupportedError(f"{name} has no linear layers to quantise; leave quantize out")
    return network


def _is_gpu(backend: Backend) -> bool:
    return not backend.traits.shares_host_memory


class _EncoderSource(WrappingSource):
    format: WeightFormat

    def __init__(self, inner: WeightSource, format: WeightFormat) -> None:
        super().__init__(inner)
        self.format, self.used = format, False

    def matrix(self, wanted: Wanted) -> Matrix:
        return self.reworked(self.inner.tensor(wanted))

    def reworked(self, values: Tensor) -> Matrix:
        self.used = True
        return Quantized(Quantize(values, self.format).run(), values.shape, self.format, values.dtype)
