"""Products of matrices."""

import math
from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Matrix, Norm, Quantized
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, norm_name, shape_text
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError


@dataclass(frozen=True)
class Linear(Op):
    """`activation(pre_norm(x) @ weight.T + bias) + residual`, in `dtype`, which is by default the weight's.

    A gated weight stacks the gate's rows on the up projection's, and gives `activation(gate) * up`, half as wide.

    `pre_norm` and a `dtype` of float32 let 16-bit weights work on a float32 residual stream. With a norm, `x` is
    float32, and is rounded to the weight's dtype once normalised. A float32 result is the plain sums, unrounded.
    """

    x: Tensor
    weight: Matrix
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    gated: bool = False
    pre_norm: Norm | None = None
    dtype: str | None = None
    single_use: bool = False
    """Only the next `Linear` reads the result, so a backend may store it in the form that that one wants."""

    def check(self) -> list[Spec]:
        x = checks.tensor("linear", "x", self.x, min_ndim=1)
        weight = checks.matrix("linear", "weight", self.weight, None if self.pre_norm else x.dtype)
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
            raise InputError(
                f"linear: x has shape {x.shape}, so weight must be (out, {x.shape[-1]}); got {weight.shape}"
            )
        rows, dtype = weight.shape[0], self.dtype or weight.dtype
        if self.gated and rows % 2:
            raise InputError(f"linear: a gated weight needs an even number of rows, got shape {weight.shape}")
        if dtype != weight.dtype and (dtype != "float32" or self.activation or self.gated):
            raise InputError(f"linear: a {weight.dtype} weight gives that dtype, or plain float32 sums")
        if self.pre_norm:
            checks.tensor("linear", "x", x, ("float32",))
            if self.pre_norm.kind not in ("layer", "rms"):
                raise InputError(f"linear: the norm must be layer or rms, got {self.pre_norm.kind!r}")
            checks.norm("linear", self.pre_norm, weight.dtype, x.shape[-1])
        shape = (*x.shape[:-1], rows // 2 if self.gated else rows)
        checks.optional("linear", "bias", self.bias, weight.dtype, (rows,))
        checks.optional("linear", "residual", self.residual, dtype, shape)
        checks.activation("linear", self.activation)
        return [Spec(shape, dtype)]

    def cost(self, meter: Meter) -> Cost:
        m, (n, k) = math.prod(meter.shape[:-1]), self.weight.shape
        nbytes = meter.moved(self.reads(), self.x, self.residual)
        return Cost(fused_name(*self.stages()), shape_text(m, n, k), self.weight.dtype, 2 * m * n * k, nbytes)

    def stages(self) -> list[str | None]:
        """The names of the norm, the product, the activation and the residual; None for those that it lacks."""
        return [
            norm_name(self.pre_norm),
            f"{self.weight.format.name} linear" if isinstance(self.weight, Quantized) else "linear",
            f"gated {self.activation or 'product'}" if self.gated else self.activation,
            None if self.residual is None else "residual",
        ]


@dataclass(frozen=True)
class Matmul(Op):
    """`a @ b` by NumPy's rules: leading axes broadcast, and a vector loses its axis."""

    a: Tensor
    b: Tensor

    def check(self) -> list[Spec]:
        a = checks.tensor("matmul", "a", self.a, min_ndim=1)
        b = checks.tensor("matmul", "b", self.b, (a.dtype,), min_ndim=1)
        if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise InputError(f"matmul: the inner sizes of shapes {a.shape} and {b.shape} differ")
        columns = b.shape[-1:] if b.ndim > 1 else ()
        return [Spec((*checks.broadcast("matmul", a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), a.dtype)]

    def cost(self, meter: Meter) -> Cost:
        sizes = (*meter.shape, self.a.shape[-1])
        return Cost("matmul", shape_text(*sizes), self.a.dtype, 2 * math.prod(sizes), meter.moved(self.reads()))
