"""From a checkpoint to a network on a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.manifest import ADAPTER_FILE
from warpnet.checkpoint.saved import saved_format
from warpnet.core import dtypes
from warpnet.core.backend import Backend, Ranks
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import OutOfMemoryError, UnsupportedError
from warpnet.formats import FORMATS
from warpnet.models.registry import build_network, check_supported, is_decoder, open_weights, overflows_float16

if TYPE_CHECKING:
    from warpnet.models import Network


class Loaded(NamedTuple):
    """A network and, if it is quantised, its format's name and what a save of it writes."""

    network: Network
    quantize: str | None = None
    stored: Mapping[str, Tensor | Array] = {}


def adapted(checkpoint: Checkpoint, adapter: Checkpoint | None = None) -> Checkpoint:
    """The checkpoint with `adapter` merged in, or else with any adapter that its own folder holds."""
    if adapter is None and not checkpoint.has(ADAPTER_FILE):
        return checkpoint
    from warpnet.checkpoint.adapted import with_adapter

    return with_adapter(checkpoint, adapter, check_supported)


def load_network(
    checkpoint: Checkpoint,
    backend: Backend,
    dtype: str,
    quantize: str | None = None,
    passages: Callable[[], Sequence[Sequence[int]]] = tuple,
    most_bytes: int | None = None,
) -> Loaded:
    """The checkpoint's network, with its weights on `backend` in `dtype`. Quantising calibrates on `passages`."""
    # The layers are first needed here, and so are imported while another thread builds the tokenizer.
    from warpnet.models.builder import Builder
    from warpnet.models.huge_pages import HugePages
    from warpnet.models.sources import WeightSource

    check_supported(checkpoint.config, quantize)
    saved = saved_format(checkpoint)
    if saved and quantize not in (None, saved):
        raise UnsupportedError(
            f"{checkpoint.folder} was saved in {saved}; leave quantize out, or load the original for {quantize}"
        )
    ranks, defers = backend if isinstance(backend, Ranks) else None, False
    if ranks:
        require_splittable(checkpoint.config)
        defers = bool(saved or not quantize)  # quantising needs the whole network, on a device
        backend = ranks.host() if defers else ranks.first
    source = WeightSource(open_weights(checkpoint), backend, most_bytes)
    if backend.traits.shares_host_memory and is_decoder(checkpoint.config) and not ranks:
        source.huge_pages = HugePages()
    build = Builder(checkpoint.config, source, dtypes.resolve(dtype, dtypes.FLOATS), ranks, defers)
    if foreign := source.weights.quantized_by:
        from warpnet.quantize.foreign import build_foreign

        loaded = Loaded(build_foreign(build, quantize), foreign)
    elif quantize and not is_decoder(checkpoint.config):
        from warpnet.quantize.encoders import build_encoder

        loaded = Loaded(build_encoder(build, FORMATS[quantize]), quantize)
    elif name := saved or quantize:
        from warpnet.quantize.loading import build_quantized

        network, stored = build_quantized(build, FORMATS[name], passages, saved=bool(saved))
        loaded = Loaded(network, name, stored)
    else:
        loaded = Loaded(build_network(build))
    if ranks:
        from warpnet.models.sharding import shard

        loaded = Loaded(shard(loaded.network, ranks, source.weights.source), loaded.quantize)
    source.weights.finish()
    if most_bytes is not None and (nbytes := loaded.network.weight_bytes) >= most_bytes:
        taken = f"{nbytes:,} bytes for each rank" if ranks else f"{nbytes:,} bytes"
        raise OutOfMemoryError(
            f"{checkpoint.folder}: the weights take {taken}, but max_memory leaves {most_bytes:,}; raise it"
        )
    return loaded


def require_splittable(config: Config) -> None:
    """Refuse a family that cannot be split among devices."""
    if not is_decoder(config):
        raise UnsupportedError(
            f"{config.source}: only decoders are split among devices, and {config.text('model_type')} is not one; "
            "name one device, or load a copy on each"
        )


def default_dtype(checkpoint: Checkpoint, backend: Backend) -> str:
    """Float32 on the CPU. On a GPU, bfloat16 if the family, config or files show that the model may need its range."""
    if not backend.traits.prefers_16_bits:
        return "float32"
    config = checkpoint.config
    check_supported(config)  # a refusal by name says more than one about the files
    holders = [(part, key) for part in (config, config.section("text_config")) for key in ("dtype", "torch_dtype")]
    stated = next((part.text(key) for part, key in holders if key in part), "")
    wide = stated == "bfloat16" or overflows_float16(config) or checkpoint.weights().mostly("bfloat16")
    return "bfloat16" if wide else "float16"
