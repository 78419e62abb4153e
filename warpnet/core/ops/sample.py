"""The ops that feed a decoder's step its tokens, and that sample the next ones."""

from dataclasses import dataclass

from warpnet.core import checks
from warpnet.core.operands import Operand
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text
from warpnet.core.paging import BlockTable, TokenHistory
from warpnet.core.sampling import BIAS_COLUMNS, MOST_TOP_LOGPROBS, PARAMETER_COLUMNS, mask_words
from warpnet.core.tensor import Tensor


@dataclass(frozen=True)
class Feed(Op):
    """The token of each of a step's `rows`. Padding rows give 0.

    An id of -1, or no `ids` at all, stands for the token that the history has at that row's index in its sequence.
    Other ids are written there.
    """

    history: TokenHistory
    rows: int
    ids: Tensor | None = None

    def check(self) -> list[Spec]:
        checks.block_table("feed", self.history.table, self.rows)
        checks.optional("feed", "ids", self.ids, "int32", (self.rows,))
        return [Spec((self.rows,), "int32")]

    def writes(self) -> list[Tensor]:
        return [self.history.tokens]

    def cost(self, meter: Meter) -> Cost:
        return meter.elementwise("feed", 0, meter.live_bytes(self.ids) + 2 * meter.live_bytes(*meter.results))


@dataclass(frozen=True)
class Outputs(Operand):
    """The rows of a step that have logits, and what follows each: a known token, or else `DRAW` or `SKIP`."""

    rows: Tensor  # int32 [count]
    targets: Tensor  # int32 [count]


@dataclass(frozen=True)
class Biases(Operand):
    """Sequence i has the `entries` from `starts[i]` up to `starts[i + 1]`."""

    starts: Tensor  # int32 [sequences + 1]
    entries: Tensor  # int32 [capacity, BIAS_COLUMNS]


@dataclass(frozen=True)
class Sample(Op):
    """The token that follows each row of float32 `logits`. One that is drawn is added to the token history.

    Without `outputs`, every row of the step has logits and draws. A skipped or padding row gives 0. A row with a logit
    that is not finite gives -1, and writes 0. The presence and frequency penalties apply only along with `biases`.
    """

    logits: Tensor
    history: TokenHistory
    parameters: Tensor  # int32 [sequences, PARAMETER_COLUMNS]
    outputs: Outputs | None = None
    biases: Biases | None = None
    masks: Tensor | None = None  # int32 [sequences, mask_words(vocab)], read for the sequences that are `masked`

    def check(self) -> list[Spec]:
        table = self.history.table
        rows, vocab = check_logits("sample", self.logits, table, self.parameters, self.outputs)
        checks.optional("sample", "masks", self.masks, "int32", (table.sequences.count, mask_words(vocab)))
        if self.biases:
            entries = self.biases.entries
            checks.optional("sample", "the biases' starts", self.biases.starts, "int32", (table.sequences.count + 1,))
            checks.optional("sample", "the biases", entries, "int32", (entries.shape[0], BIAS_COLUMNS))
        return [Spec((rows,), "int32")]

    def writes(self) -> list[Tensor]:
        return [self.history.tokens]

    def cost(self, meter: Meter) -> Cost:
        return pass_over_logits("sample", self.logits, meter)


@dataclass(frozen=True)
class LogProbs(Op):
    """Of each row's softmax: the log-probability of its token; then the ids of the likeliest, and theirs.

    Only a sequence's first `top_logprobs` alternatives are given, best first and the lowest id first among equals. All
    else is 0, as is the row of a sequence that wants none, and one whose token is -1.
    """

    logits: Tensor
    tokens: Tensor
    table: BlockTable
    parameters: Tensor
    outputs: Outputs | None = None

    def check(self) -> list[Spec]:
        rows, _ = check_logits("logprobs", self.logits, self.table, self.parameters, self.outputs)
        checks.optional("logprobs", "tokens", self.tokens, "int32", (rows,))
        top = rows, MOST_TOP_LOGPROBS
        return [Spec((rows,), "float32"), Spec(top, "int32"), Spec(top, "float32")]

    def cost(self, meter: Meter) -> Cost:
        return pass_over_logits("logprobs", self.logits, meter)


def check_logits(
    op: str, logits: Tensor, table: BlockTable, parameters: Tensor, outputs: Outputs | None
) -> tuple[int, int]:
    """Refuse logits that do not suit a step. Returns their rows and the size of the vocabulary."""
    rows, vocab = checks.tensor(op, "logits", logits, ("float32",), min_ndim=2).shape[:2]
    checks.optional(op, "logits", logits, "float32", (rows, vocab or 1))
    checks.block_table(op, table, rows)
    checks.optional(op, "parameters", parameters, "int32", (table.sequences.count, PARAMETER_COLUMNS))
    if outputs:
        checks.optional(op, "the outputs' rows", outputs.rows, "int32", (rows,))
        checks.optional(op, "the outputs' targets", outputs.targets, "int32", (rows,))
    return rows, vocab


def pass_over_logits(name: str, logits: Tensor, meter: Meter) -> Cost:
    """The cost of reading each live row once."""
    rows, vocab = meter.shape[0], logits.shape[1]
    return Cost(name, shape_text(rows, vocab), "float32", rows * vocab, meter.live_bytes(logits, *meter.results))
