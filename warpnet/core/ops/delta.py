"""Gated DeltaNet, a recurrent layer that mixes tokens in place of attention."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Norm, Sequences
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text, whole_bytes
from warpnet.core.recurrence import MAX_DELTA_SIZE, MAX_TAPS, SLOT_COLUMNS, DeltaHeads, SlotState
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, UnsupportedError

L2_EPS = 1e-6
_NAME = "gated delta"


@dataclass(frozen=True)
class GatedDelta(Op):
    """The gated delta rule within each sequence, as `[T, heads.count * heads.size]`. Padding holds arbitrary bits.

    `inputs` has `q`, `k`, `v`, `z`, `b` and `a` side by side, or `b` and `a` in a second tensor. `q`, `k` and `v` pass
    a causal convolution of each column and SiLU, and `q` and `k` are divided by `sqrt(sum of squares + L2_EPS)`. Each
    value head then has a matrix `S`, at first of zeros, and for each token:

        S *= exp(-exp(log_rates) * softplus(a + step_bias))
        S += outer(sigmoid(b) * (v - S @ k), k)
        result = norm(S @ q / sqrt(key_size)) * silu(z)

    With a `state`, each sequence goes on from where it stopped.
    """

    inputs: tuple[Tensor, ...]
    heads: DeltaHeads
    sequences: Sequences
    filters: Tensor  # float32 [taps, heads.convolved]; the last tap is the token's own
    log_rates: Tensor  # float32 [heads.count]
    step_bias: Tensor  # float32 [heads.count]
    norm: Norm  # rms, with a float32 weight as wide as a value head
    state: SlotState | None = None

    def check(self) -> list[Spec]:
        heads, x = self.heads, checks.tensor(_NAME, "x", self.inputs[0], min_ndim=2)
        if heads.key_count < 1 or heads.count < 1 or heads.count % heads.key_count:
            raise InputError(f"{_NAME}: {heads.count} value heads cannot share {heads.key_count} key heads")
        if not (0 < heads.size <= MAX_DELTA_SIZE and 0 < heads.key_size <= MAX_DELTA_SIZE):
            raise UnsupportedError(f"{_NAME}: heads must be 1 to {MAX_DELTA_SIZE} wide, got {heads}")
        if not 0 < heads.taps <= MAX_TAPS:
            raise UnsupportedError(f"{_NAME}: the convolution must have 1 to {MAX_TAPS} taps, got {heads.taps}")
        rows, values = x.shape[0], heads.count * heads.size
        widths = heads.convolved + values, 2 * heads.count
        for tensor, width in zip(self.inputs, widths if len(self.inputs) > 1 else [sum(widths)], strict=True):
            checks.optional(_NAME, "an input", tensor, x.dtype, (rows, width))
        checks.optional(_NAME, "the filters", self.filters, "float32", (heads.taps, heads.convolved))
        checks.optional(_NAME, "the rates", self.log_rates, "float32", (heads.count,))
        checks.optional(_NAME, "the step's bias", self.step_bias, "float32", (heads.count,))
        if self.norm.kind != "rms" or self.norm.weight is None or self.norm.bias is not None:
            raise InputError(f"{_NAME}: the norm must be rms, with a weight and no bias")
        checks.norm(_NAME, self.norm, "float32", heads.size)
        if self.sequences.table is None and rows % self.sequences.count:
            raise InputError(f"{_NAME}: {self.sequences.count} sequences cannot share {rows} rows equally")
        if self.state:
            self._check_state(self.state)
        return [Spec((rows, values), x.dtype)]

    def _check_state(self, state: SlotState) -> None:
        pool, count = checks.tensor(_NAME, "the state", state.pool, min_ndim=4), self.sequences.count
        shape = (*pool.shape[:2], self.heads.count, self.heads.record_size(state.most_drafts))
        checks.optional(_NAME, "the state", pool, "float32", shape)
        checks.optional(_NAME, "the sequences' lengths", state.lengths, "int32", (count,))
        checks.optional(_NAME, "the sequences' slots", state.slots, "int32", (count, SLOT_COLUMNS))
        if not 0 <= state.layer < pool.shape[1]:
            raise InputError(f"{_NAME}: layer {state.layer} is outside the state's 0 to {pool.shape[1] - 1}")
        if not 0 <= state.drafts <= state.most_drafts:
            raise InputError(f"{_NAME}: the state has room for {state.most_drafts} drafts, got {state.drafts}")

    def reads(self) -> list[Tensor]:
        return [*super().reads(), *self.writes()]

    def writes(self) -> list[Tensor]:
        return [self.state.first_slot] if self.state else []

    def cost(self, meter: Meter) -> Cost:
        heads, tokens = self.heads, meter.shape[0]
        matrices = heads.count * heads.size * heads.key_size
        nbytes = meter.live_bytes(*self.inputs, *meter.results)
        nbytes += whole_bytes([self.filters, self.log_rates, self.step_bias, self.norm.weight])
        if self.state and meter.live:  # each is written, and read unless the sequence is new
            pairs = zip(meter.live.lengths, meter.live.contexts, strict=True)
            nbytes += 4 * matrices * sum(1 + (context > length) for length, context in pairs)
        shape = shape_text(tokens, f"{heads.count}/{heads.key_count}", heads.size, heads.key_size)
        return Cost(_NAME, shape, self.inputs[0].dtype, 6 * tokens * matrices, nbytes)
