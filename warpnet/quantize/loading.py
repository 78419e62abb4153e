"""Builds a quantised decoder, from a save or by quantising an ordinary checkpoint."""

from dataclasses import replace

from warpnet.core.dtypes import Array
from warpnet.core.operands import WeightFormat
from warpnet.core.tensor import Tensor
from warpnet.models import DecoderNetwork
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.quantize.calibration import Passages, calibrate, needs_correction
from warpnet.quantize.sources import KeepingSource, QuantizingSource, SavedSource

_CORRECTION = "lm_head.correction"


def build_quantized(
    plain: Builder, format: WeightFormat, passages: Passages, *, saved: bool
) -> tuple[DecoderNetwork, dict[str, Tensor | Array]]:
    """The network, and what a save of it writes, by name."""
    source = (SavedSource if saved else QuantizingSource)(plain.source, format)
    keeping = KeepingSource(source)
    build, bias = replace(plain, source=keeping), None
    network = build_network(build)
    assert isinstance(network, DecoderNetwork)
    if isinstance(source, QuantizingSource):
        build.weights.finish()  # before the long part
        if build.ranks:
            from warpnet.models.sharding import check_split

            check_split(network, build.ranks.count, build.weights.source)
            source.sets_aside = not (needs_correction(network) or source.backend.traits.shares_host_memory)
        if (correction := calibrate(network, source, passages)) is not None:
            keeping.stored[_CORRECTION], bias = correction, build.upload(_CORRECTION, correction)
    elif needs_correction(network):
        bias = build.tensor(_CORRECTION, network.vocab_size)
    if network.lm_head and bias is not None:
        network = replace(network, lm_head=replace(network.lm_head, bias=bias))
    return network, keeping.stored
