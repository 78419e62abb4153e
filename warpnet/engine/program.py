"""What a step computes: the ops around a decoder's forward pass, which feed it, sample from it and draft for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from warpnet.core import ops
from warpnet.core.dtypes import Array
from warpnet.core.operands import Sequences
from warpnet.core.ops.cross_attention import EncodedKV
from warpnet.core.ops.speech import TranscriptRules
from warpnet.core.paging import BlockTable, TokenHistory
from warpnet.core.program import Program, record
from warpnet.core.sampling import mask_words
from warpnet.core.tensor import Shape, Tensor
from warpnet.engine.cache import CacheLayout, CacheTensors
from warpnet.engine.step import StepInputs, StepShape, packed_size, unpack
from warpnet.models import DecoderNetwork
from warpnet.models.layers import Forward

if TYPE_CHECKING:
    from warpnet.engine.hearing import Hearing


class StepResults(NamedTuple):
    """What a step gives. Those that its shape does not ask for are None."""

    tokens: Array
    """What follows each row that has logits; -1 if they were not finite."""
    accepted: Array | None = None
    """For each sequence: its first `accepted + 1` tokens count."""
    logprobs: Array | None = None
    top_ids: Array | None = None
    top_logprobs: Array | None = None


class _Rows(NamedTuple):
    """The rows of one forward pass."""

    tables: list[BlockTable]
    positions: Tensor
    drafts: int = 0
    """This many places at the end of each sequence hold drafts."""


@dataclass(frozen=True, eq=False)
class StepProgram:
    """The steps of `network` on a cache. Drafts come from `draft`, or else from n-grams."""

    network: DecoderNetwork
    draft: DecoderNetwork | None
    layout: CacheLayout
    cache: CacheTensors
    hearing: "Hearing | None" = None

    def record(self, shape: StepShape) -> tuple[Program, list[str]]:
        """The program, and the field of `StepResults` that each of its outputs is. Masks are its second input."""
        inputs: list[tuple[Shape, str]] = [((packed_size(shape, len(self.layout.windows)),), "int32")]
        if shape.masked:
            inputs.append(((shape.sequences, mask_words(self.network.vocab_size)), "int32"))
        results: dict[str, Tensor] = {}

        def run(packed: Tensor, masks: Tensor | None = None) -> Sequence[Tensor]:
            results.update(self.run(shape, unpack(shape, len(self.layout.windows), packed), masks))
            return list(results.values())

        return record(run, self.cache.tokens._backend, inputs), list(results)

    def run(self, shape: StepShape, inputs: StepInputs, masks: Tensor | None = None) -> dict[str, Tensor]:
        """The results of one step, by name."""
        results: dict[str, Tensor] = {}
        if shape.drafts:
            self._draft(shape, inputs)
        rows = self._rows(inputs, self.network, shape.drafts, 1 + shape.drafts)
        history = self._history(rows)
        ids = ops.Feed(history, shape.rows, inputs.ids).run()
        if self.draft and not shape.drafts:  # its cache must keep up
            self._stream(self.draft, ids, self._rows(inputs, self.draft), inputs)
        logits = self.network.logits_of(self._stream(self.network, ids, rows, inputs))
        if hearing := self.hearing:
            rules = hearing.suppressed, hearing.marks
            logits = TranscriptRules(logits, history, inputs.parameters, inputs.outputs, *rules).run()
        tokens = results["tokens"] = ops.Sample(
            logits, history, inputs.parameters, inputs.outputs, inputs.biases, masks
        ).run()
        if shape.logprobs:
            scores = ops.LogProbs(logits, tokens, history.table, inputs.parameters, inputs.outputs).run_all()
            results.update(zip(("logprobs", "top_ids", "top_logprobs"), scores, strict=True))
        if shape.drafts:
            ids, tokens = ids.reshape(shape.sequences, -1), tokens.reshape(shape.sequences, -1)
            results["accepted"] = ops.Accept(ids, tokens, self.cache.rejected).run()
        return results

    def logits(self, shape: StepShape, inputs: StepInputs) -> Tensor:
        """What a step without drafts would sample from."""
        rows = self._rows(inputs, self.network)
        ids = ops.Feed(self._history(rows), shape.rows, inputs.ids).run()
        return self.network.logits_of(self._stream(self.network, ids, rows, inputs))

    def _draft(self, shape: StepShape, inputs: StepInputs) -> None:
        """Write each sequence's drafts to the history, after its last token.

        A draft model samples with the same parameters and noise, so it draws the same token wherever it agrees.
        """
        if self.draft is None:
            ops.NgramDraft(self._history(self._rows(inputs, self.network)), shape.drafts).run_all()
            return
        for done in range(shape.drafts + 1):  # the last pass only fills the cache, in case every draft is accepted
            rows = self._rows(inputs, self.draft, done)
            history = self._history(rows)
            stream = self._stream(self.draft, ops.Feed(history, shape.sequences).run(), rows, inputs)
            if done < shape.drafts:
                ops.Sample(self.draft.logits_of(stream), history, inputs.parameters, biases=inputs.biases).run()

    def _rows(self, inputs: StepInputs, network: DecoderNetwork, drafts: int = 0, queries: int = 1) -> _Rows:
        """The last `queries` places of each sequence once it has gained `drafts` tokens; or simply the step's rows."""
        if inputs.previous is None:
            return _Rows(inputs.tables, inputs.positions)
        last_position = network.max_tokens - 1 + network.position_offset(network.max_tokens)
        lengths, positions = ops.Rewind(
            inputs.tables[0].lengths,
            inputs.positions,
            inputs.previous,
            self.cache.rejected,
            last_position,
            drafts,
            queries,
        ).run_all()
        return _Rows([replace(table, lengths=lengths) for table in inputs.tables], positions, drafts)

    def _history(self, rows: _Rows) -> TokenHistory:
        return TokenHistory(self.cache.tokens, rows.tables[0])

    def _stream(self, network: DecoderNetwork, ids: Tensor, rows: _Rows, inputs: StepInputs) -> Tensor:
        """The residual stream of the rows that get logits."""
        sequences: Sequences = rows.tables[0].sequences
        outputs = inputs.outputs
        keep = None if outputs is None else lambda x: ops.Gather(x, outputs.rows).run()
        caches = self.layout.caches(self.cache, rows.tables)
        lengths = rows.tables[0].lengths
        slots = {} if inputs.slots is None else self.layout.slots(self.cache, lengths, inputs.slots, rows.drafts)
        encoded = None
        if self.hearing and inputs.encoded is not None:
            encoded = EncodedKV(self.hearing.pool, inputs.encoded, rows.tables[0])
        return network.stream(ids, Forward(sequences, rows.positions, caches, keep, slots, encoded))
