"""How many tokens to draft in each step: as many as the recent acceptance and the load make worthwhile."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpnet.core.operands import Quantized
from warpnet.models import DecoderNetwork

_NGRAM_DEPTHS, _MODEL_DEPTHS = (3, 7), (2, 4)
_OVERHEAD = 0.15  # of a plain step: the extra kernels, and projections that no longer include their norms
_SMOOTHING = 0.25  # the weight of the latest step in an estimate
_RECOVERY = 0.01  # added to a chance in each step that drafts nothing, so that drafting is tried again
_MATCH_TOKENS = 3
_QUANTIZED_RIDGE_ROWS = 32  # their kernel takes 16 rows at a time


class Speculation(NamedTuple):
    """What a user asked for."""

    draft: DecoderNetwork | None = None
    """None for n-grams."""
    depth: int | None = None
    """The tokens to draft for each sequence, whatever comes of them; None to adapt."""


@dataclass(slots=True)
class Acceptance:
    """What one sequence's drafts have come to of late."""

    first: float = 0.5
    """The chance that a step's first draft is accepted."""
    further: float = 0.75
    """The chance that a draft is, once the one before it has been."""
    misses: int = 2
    """The steps since one was."""
    history: bytearray | None = None

    def note(self, depth: int, accepted: int) -> None:
        """Learn from a step that had `depth` drafts."""
        self.first += _SMOOTHING * (bool(accepted) - self.first)
        self.misses = 0 if accepted else self.misses + 1
        if accepted and depth > 1:
            self.further += _SMOOTHING * ((accepted - 1) / min(accepted, depth - 1) - self.further)

    def repeats(self, tokens: list[int]) -> bool:
        """Whether the last few tokens have occurred before, so that a lookup has a fair chance."""
        history = self.history = self.history or bytearray()
        history += array("i", tokens[len(history) // 4 :])
        return history.rfind(history[-4 * _MATCH_TOKENS :], 0, len(history) - 4) >= 0


class DepthChooser:
    """Chooses from counts alone, never from the clock, so that the same requests take the same steps.

    A step of n rows is taken to last `1 + n / ridge_rows`, and one pass of a draft model `draft_share` of that.
    """

    def __init__(self, speculation: Speculation, ridge_rows: int, most_rows: int, draft_share: float) -> None:
        self._looks_up, self._fixed = speculation.draft is None, speculation.depth
        self._ridge_rows, self._most_rows, self._draft_share = ridge_rows, most_rows, draft_share
        self.depths = (self._fixed,) if self._fixed else _NGRAM_DEPTHS if self._looks_up else _MODEL_DEPTHS

    def may_draft(self, count: int) -> bool:
        """Whether a step of this many sequences could gain."""
        return bool(self._fixed) or count <= max(self._ridge_rows // 4, 4)

    def choose(self, sequences: Sequence[tuple[Acceptance, list[int]]]) -> int:
        """The depth for a step of these decodes, each with its tokens."""
        count = len(sequences)
        depths = [depth for depth in self.depths if count * (1 + depth) <= self._most_rows]
        if self._fixed:
            return max(depths, default=0)
        hopeful = [own for own, tokens in sequences if not self._looks_up or own.misses < 2 or own.repeats(tokens)]
        best, best_rate = 0, count / self._seconds(count, 0)
        for depth in depths if hopeful else ():
            accepted = sum(own.first * sum(own.further**power for power in range(depth)) for own in hopeful)
            if (rate := (count + accepted) / self._seconds(count, depth)) > best_rate:
                best, best_rate = depth, rate
        if not best:
            for own in hopeful:
                own.first, own.misses = min(own.first + _RECOVERY, 1), own.misses + 1
        return best

    def _seconds(self, count: int, depth: int) -> float:
        plain = 1 + count / self._ridge_rows
        verify = plain * (1 + _OVERHEAD) + count * depth / self._ridge_rows if depth else plain
        return verify + self._draft_share * plain * (depth + 1)


def depth_chooser(network: DecoderNetwork, speculation: Speculation, ridge_rows: int, most_rows: int) -> DepthChooser:
    """The chooser for `network`. A pass of a draft model is bound by its weights' bytes, or else by its launches."""
    draft, share = speculation.draft, 0.0
    if draft:
        share = max(draft.weight_bytes / network.weight_bytes, 0.2 * len(draft.blocks) / len(network.blocks))
    if isinstance(network.embedding.tokens, Quantized):
        ridge_rows = min(ridge_rows, _QUANTIZED_RIDGE_ROWS)
    return DepthChooser(speculation, ridge_rows, most_rows, share)
