"""Lowers `PostNorm`."""

from warpnet.backends.cuda.interface.post_norm import POST_NORM_THREADS, POST_NORM_VECTORS, PostNormParams
from warpnet.backends.cuda.launch import Launch, is_aligned
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.core.ops import Map, Normalize
from warpnet.core.ops.post_norm import PostNorm
from warpnet.core.tensor import Tensor


@lowers(PostNorm)
def _post_norm(lowering: Lowering, op: PostNorm, out: Tensor) -> None:
    width, (gain,) = out.shape[-1], op.norm.vectors
    fits = width % 4 == 0 and width <= 4 * POST_NORM_VECTORS * POST_NORM_THREADS
    if not (fits and all(map(is_aligned, (op.x, gain, op.residual)))):
        total = lowering.compute(Map(lowering.compute(Normalize(op.x, op.norm)), "add", op.residual))
        return lowering.add(Map(total, "multiply", op.scale), [out])
    params = PostNormParams(
        x=op.x,
        gain=gain,
        residual=op.residual,
        out=out,
        rows=out.size // width,
        width=width,
        eps=float(op.norm.eps),
        scale=float(op.scale),
    )
    lowering.emit(Launch("post_norm", params, prefetches=[gain]))
