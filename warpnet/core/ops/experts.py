"""A mixture of experts: gated MLPs, of which a router chooses a few for each row."""

from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core import checks
from warpnet.core.operands import Matrix, Norm, Operand, Quantized, Sequences
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, fused_name, norm_name, shape_text, whole_bytes
from warpnet.core.ops.linear import Linear
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

MAX_EXPERTS, MAX_ACTIVE_EXPERTS = 512, 16


class Clamp(NamedTuple):
    """gpt-oss's gate: `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within it either way."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Router(Operand):
    """Gives each row a logit for each expert, and chooses the `active` largest; of equal ones, the first.

    Their shares are the softmax of the chosen logits or, without `renormalize`, their part of the softmax of all.
    """

    weight: Tensor  # [experts, width], and one more row if it `gates_shared`
    active: int
    bias: Tensor | None = None
    renormalize: bool = True
    scales: Tensor | None = None  # float32 [experts], which multiply the shares
    norm: Norm | None = None  # in place of the experts' own
    gates_shared: bool = False  # the sigmoid of one last logit is the shared expert's share, which is otherwise 1

    @property
    def experts(self) -> int:
        """How many there are to choose from."""
        return self.weight.shape[0] - self.gates_shared


@dataclass(frozen=True)
class Padding(Operand):
    """Which rows of a pass are padding: those past a table's last sequence, or else those of a sequence of length 0."""

    sequences: Sequences
    lengths: Tensor | None = None  # int32 [sequences.count]


@dataclass(frozen=True)
class Experts(Op):
    """`residual`, plus the results of each row's chosen experts and `shared`, each times its share. All are float32.

    An expert is two `Linear`s on `pre_norm(x)`: a gated one, whose result is rounded to the weights' dtype, and one
    that gives float32 sums. Each matrix and bias holds the rows of one expert after another. Shares are added from the
    largest logit down. A row whose logits are not finite gives NaN, and a padding row arbitrary bits.
    """

    x: Tensor  # [T, width]
    pre_norm: Norm
    router: Router
    up: Matrix  # [experts * 2 * inner, width]: an expert's gate, then its up projection
    down: Matrix  # [experts * width, inner]
    activation: str | Clamp
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    shared: Tensor | None = None  # [T, width]: the result of an MLP that every row takes
    residual: Tensor | None = None
    padding: Padding | None = None

    @property
    def inner(self) -> int:
        """The width of an expert's hidden layer."""
        return self.down.shape[1]

    @property
    def logits(self) -> Linear:
        """The op that gives the router's logits."""
        router = self.router
        return Linear(self.x, router.weight, router.bias, pre_norm=router.norm or self.pre_norm, dtype="float32")

    def check(self) -> list[Spec]:
        x, router = checks.tensor("experts", "x", self.x, ("float32",), min_ndim=2), self.router
        self.logits.check()
        dtype, count, width = router.weight.dtype, router.experts, x.shape[-1]
        if x.ndim != 2 or not 0 < router.active <= min(count, MAX_ACTIVE_EXPERTS) or count > MAX_EXPERTS:
            raise InputError(
                f"experts: cannot choose {router.active} of {count} for x of shape {x.shape}; "
                f"it takes a matrix, and up to {MAX_ACTIVE_EXPERTS} of {MAX_EXPERTS}"
            )
        checks.norm("experts", self.pre_norm, dtype, width)
        checks.optional("experts", "the router's scales", router.scales, "float32", (count,))
        checks.matrix("experts", "down", self.down, dtype, min_ndim=2)
        for name, matrix, bias, shape in (
            ("up", self.up, self.up_bias, (count * 2 * self.inner, width)),
            ("down", self.down, self.down_bias, (count * width, self.inner)),
        ):
            if checks.matrix("experts", name, matrix, dtype).shape != shape or not all(shape):
                raise InputError(f"experts: {name} must have shape {shape} and elements, got {matrix.shape}")
            checks.optional("experts", f"the bias of {name}", bias, dtype, shape[:1])
        if not isinstance(self.activation, Clamp):
            checks.activation("experts", self.activation)
        if router.gates_shared and self.shared is None:
            raise InputError("experts: the router gates a shared expert, but none is given")
        checks.optional("experts", "shared", self.shared, "float32", x.shape)
        checks.optional("experts", "residual", self.residual, "float32", x.shape)
        return [Spec(x.shape, "float32")]

    def cost(self, meter: Meter) -> Cost:
        """Which experts are read depends on the data, so this counts as many as even routing would reach."""
        (rows, width), count, active = meter.shape, self.router.experts, self.router.active
        stacks = [matrix.data if isinstance(matrix, Quantized) else matrix for matrix in (self.up, self.down)]
        unread = whole_bytes([*stacks, self.up_bias, self.down_bias]) * (1 - active / count) ** rows
        reads = set(self.reads()) - set(_tables(self.padding))
        nbytes = meter.moved(reads, self.x, self.shared, self.residual) - round(unread)
        kind = f"{self.up.format.name} experts" if isinstance(self.up, Quantized) else "experts"
        name = fused_name(norm_name(self.pre_norm), kind, None if self.residual is None else "residual")
        flops = 2 * rows * width * (self.router.weight.shape[0] + 3 * active * self.inner)
        return Cost(name, shape_text(rows, f"{active} of {count}", self.inner, width), self.up.dtype, flops, nbytes)


def _tables(padding: Padding | None) -> tuple[Tensor | None, ...]:
    return (padding.sequences.table, padding.lengths) if padding else ()
