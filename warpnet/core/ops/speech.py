"""The ops at either end of Whisper: the spectrogram that it hears, and the rules on what it may write."""

from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core import checks
from warpnet.core.ops.base import Op, Spec
from warpnet.core.ops.cost import Cost, Meter, shape_text, whole_bytes
from warpnet.core.ops.sample import Outputs, check_logits, pass_over_logits
from warpnet.core.paging import TokenHistory
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

SAMPLE_RATE = 16_000
FRAME_SAMPLES, HOP_SAMPLES = 400, 160
FREQUENCIES = FRAME_SAMPLES // 2 + 1

# The bits that say when a token is suppressed.
ALWAYS, AT_START = 1, 2
FORBIDDEN = -1e30  # the logit of a token that may not come. The sampler takes an infinity for an overflow


@dataclass(frozen=True)
class LogMel(Op):
    """The spectrogram `[clips, samples // HOP_SAMPLES, mels]` of float32 `[clips, samples]`, in `dtype`.

    Frames are centred on each hop, with the clip's ends reflected, under a periodic Hann window. Their power goes
    through `filters` to `log10(max(x, 1e-10))`, which is raised to the clip's maximum less 8, and then to `x / 4 + 1`.
    Past its first `frames`, a clip's result is zeros.
    """

    samples: Tensor
    frames: Tensor  # int32 [clips]
    filters: Tensor  # float32 [FREQUENCIES, mels]
    dtype: str

    def check(self) -> list[Spec]:
        shape = checks.tensor("log-mel", "samples", self.samples, ("float32",)).shape
        if len(shape) != 2 or shape[1] < FRAME_SAMPLES:
            raise InputError(f"log-mel: samples must have shape (clips, at least {FRAME_SAMPLES}), got {shape}")
        checks.optional("log-mel", "frames", self.frames, "int32", shape[:1])
        mels = checks.tensor("log-mel", "filters", self.filters, ("float32",), min_ndim=2).shape[1]
        checks.optional("log-mel", "filters", self.filters, "float32", (FREQUENCIES, mels))
        return [Spec((shape[0], shape[1] // HOP_SAMPLES, mels), self.dtype)]

    def cost(self, meter: Meter) -> Cost:
        clips, frames, mels = meter.results[0].shape
        flops = 2 * clips * frames * FREQUENCIES * (2 * FRAME_SAMPLES + mels)
        nbytes = whole_bytes([*self.reads(), *meter.results])
        return Cost("log-mel", shape_text(clips, frames, mels), "float32", flops, nbytes)


class Marks(NamedTuple):
    """Where a vocabulary has its special tokens: text lies below `end`, and timestamps above `no_timestamps`."""

    end: int
    no_timestamps: int
    latest_start: int
    """The last timestamp that a reply may begin with."""


@dataclass(frozen=True)
class TranscriptRules(Op):
    """Float32 `logits`, with `FORBIDDEN` for the tokens that may not come next. Rows before `reply_start` keep theirs.

    Beside the `suppressed` tokens, and unless the prompt ends in `no_timestamps`: a reply begins with a timestamp,
    timestamps come in pairs except before the end, a segment's second is above its first, and none falls. If together
    they are likelier than the best other token, one must come. Skipped and padding rows hold arbitrary bits.
    """

    logits: Tensor
    history: TokenHistory
    parameters: Tensor  # as `Sample`'s
    outputs: Outputs | None
    suppressed: Tensor  # uint8 [vocab], of ALWAYS and AT_START
    marks: Marks

    def check(self) -> list[Spec]:
        op = "transcript rules"
        rows, vocab = check_logits(op, self.logits, self.history.table, self.parameters, self.outputs)
        checks.optional(op, "suppressed", self.suppressed, "uint8", (vocab,))
        if not 0 <= self.marks.end < self.marks.no_timestamps < vocab:
            raise InputError(f"{op}: {self.marks} do not lie in order within a vocabulary of {vocab}")
        return [Spec((rows, vocab), "float32")]

    def cost(self, meter: Meter) -> Cost:
        return pass_over_logits("transcript rules", self.logits, meter)
