"""The two ends of a decoder's step: its tokens in, and the next ones out."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.paging import Cache, Histories
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class Recall(Op):
    """`ids` with each -1 replaced by the token last sampled for its sequence's slot. Padding rows give 0.

    Every id is also written to its place in `cache.tokens`.
    """

    ids: Tensor
    cache: Cache
    histories: Histories

    def check(self) -> list[Spec]:
        ids = checks.tensor("recall", "ids", self.ids, ("int32",), min_ndim=1)
        checks.optional("recall", "ids", ids, "int32", ids.shape[:1])
        checks.histories("recall", self.histories, ids.shape[0])
        return [Spec(ids.shape, "int32")]

    def writes(self) -> list[Tensor]:
        return [self.cache.tokens]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("recall", 0, meter.live_bytes(self.ids) + 2 * meter.live_bytes(*meter.results))


@dataclass(frozen=True)
class Sample(Op):
    """Each sequence's next token, from its row of float32 `logits`; it is also noted in `cache.latest`.

    `backends.numpy.sampling` gives the rule. A row whose slot is -1, or past the live count, gives 0 and notes nothing.
    A row with a logit that is not finite gives -1 and notes 0.
    """

    logits: Tensor
    cache: Cache
    histories: Histories

    def check(self) -> list[Spec]:
        count = self.histories.sequences.count
        logits = checks.tensor("sample", "logits", self.logits, ("float32",), min_ndim=2)
        checks.optional("sample", "logits", logits, "float32", (count, logits.shape[1] or 1))
        checks.histories("sample", self.histories, count)
        return [Spec((count,), "int32")]

    def writes(self) -> list[Tensor]:
        return [self.cache.latest]

    def cost(self, meter: Meter) -> Cost:
        rows, vocab = meter.shape[0], self.logits.shape[1]
        nbytes = meter.live_bytes(self.logits, *meter.results)
        return Cost("sample", shape_text(rows, vocab), "float32", rows * vocab, nbytes)
