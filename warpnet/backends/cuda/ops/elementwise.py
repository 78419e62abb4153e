"""Lowers `Patches`."""

from warpnet.backends.cuda.interface.common import Dtype
from warpnet.backends.cuda.interface.elementwise import PatchParams
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.core.ops import Patches
from warpnet.core.tensor import Tensor


@lowers(Patches)
def _patches(lowering: Lowering, op: Patches, out: Tensor) -> None:
    images, height, width, channels = op.pixels.shape
    params = PatchParams(
        pixels=op.pixels,
        scale=op.scale,
        offset=op.offset,
        out=out,
        pixel_dtype=Dtype[op.pixels.dtype],
        images=images,
        height=height,
        width=width,
        channels=channels,
        size=op.size,
    )
    lowering.emit(Launch(f"patches.{out.dtype}", params))
