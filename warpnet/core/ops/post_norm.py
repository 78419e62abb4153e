"""The norm of a branch's result on its way into a decoder's residual stream."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Norm
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, norm_flops, norm_name
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class PostNorm(Op):
    """`(residual + norm(x)) * scale`, all in float32. The norm is rms, with a weight and no bias."""

    x: Tensor
    norm: Norm
    residual: Tensor
    scale: float = 1.0

    def check(self) -> list[Spec]:
        x = checks.tensor("post_norm", "x", self.x, ("float32",), min_ndim=1)
        if self.norm.kind != "rms" or self.norm.weight is None or self.norm.bias is not None:
            raise InputError("post_norm: the norm must be rms, with a weight and no bias")
        checks.norm("post_norm", self.norm, x.dtype, x.shape[-1])
        checks.optional("post_norm", "residual", self.residual, x.dtype, x.shape)
        return [Spec(x.shape, x.dtype)]

    def cost(self, meter: Meter) -> Cost:
        nbytes = meter.moved(self.reads(), self.x, self.residual)
        return meter.elementwise(fused_name(norm_name(self.norm), "residual"), norm_flops(self.norm) + 2, nbytes)
