"""Speculative decoding on the device: guess a few tokens, and keep those that the model would have drawn itself.

The host plans a step before it has seen the last one's results, so it assumes that every draft was accepted. `Accept`
leaves the number that were not on the device, and the next step's `Rewind` takes it off the host's figures.
"""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.paging import TokenHistory
from warpnet.core.tensor import Tensor

MOST_DRAFTS = 7
SHORTEST_NGRAM, LONGEST_NGRAM = 2, 8


@dataclass(frozen=True)
class Rewind(Op):
    """The true lengths of a step's sequences, and the positions of their rows.

    `previous[i]` is sequence i's index in the last step, if that had drafts, and otherwise -1. Such a sequence must be
    a decode whose one row is row i, and it is shortened by `rejected[previous[i]]`.

    In a step of nothing but decodes, `drafts` also lengthens each sequence, and its last `queries` tokens become its
    rows. Positions stop at `last_position`, since drafts may run past the end of the context.
    """

    lengths: Tensor
    positions: Tensor
    previous: Tensor
    rejected: Tensor
    last_position: int
    drafts: int = 0
    queries: int = 1

    def check(self) -> list[Spec]:
        lengths = checks.tensor("rewind", "lengths", self.lengths, ("int32",), min_ndim=1)
        positions = checks.tensor("rewind", "positions", self.positions, ("int32",), min_ndim=1)
        checks.optional("rewind", "previous", self.previous, "int32", lengths.shape)
        checks.tensor("rewind", "rejected", self.rejected, ("int32",), min_ndim=1)
        return [Spec(lengths.shape, "int32"), Spec((positions.size * self.queries,), "int32")]

    def cost(self, meter: Meter) -> Cost:
        return _bookkeeping("rewind", self, meter)


@dataclass(frozen=True)
class NgramDraft(Op):
    """Writes `count` guesses to the history after each decode's last token. It has no result.

    It finds the longest run, of SHORTEST_NGRAM to LONGEST_NGRAM tokens, that ends the history and also occurs earlier,
    and the latest among equals. The guesses are what followed that, and repeat once they reach the end. Without such a
    run they are zeros.
    """

    history: TokenHistory
    count: int

    def check(self) -> list[Spec]:
        checks.block_table("ngram draft", self.history.table, self.history.table.sequences.count)
        return []

    def writes(self) -> list[Tensor]:
        return [self.history.tokens]

    def cost(self, meter: Meter) -> Cost:
        contexts = meter.live.contexts if meter.live else []
        return Cost("ngram draft", shape_text(len(contexts), self.count), "int32", 0, 4 * sum(contexts))


@dataclass(frozen=True)
class Accept(Op):
    """For each sequence, how many of its leading drafts the model drew too. The rest are counted in `rejected`.

    A sequence's `ids` are its last token and then its drafts, and `sampled` has what followed each.
    """

    ids: Tensor  # int32 [sequences, 1 + drafts]
    sampled: Tensor
    rejected: Tensor

    def check(self) -> list[Spec]:
        ids = checks.tensor("accept", "ids", self.ids, ("int32",), min_ndim=2)
        checks.optional("accept", "sampled", self.sampled, "int32", ids.shape)
        checks.optional("accept", "rejected", self.rejected, "int32", (max(self.rejected.size, ids.shape[0]),))
        return [Spec(ids.shape[:1], "int32")]

    def writes(self) -> list[Tensor]:
        return [self.rejected]

    def cost(self, meter: Meter) -> Cost:
        return _bookkeeping("accept", self, meter)


def _bookkeeping(name: str, op: Op, meter: Meter) -> Cost:
    return meter.elementwise(name, 0, sum(tensor.nbytes for tensor in (*op.reads()[:2], *meter.results)))
