"""The decoder that every generating family shares. Its residual stream and its logits are float32."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from warpnet.core import ops
from warpnet.core.batch import Batch
from warpnet.core.dtypes import Array
from warpnet.core.operands import Heads, Matrix, Norm, Rotation, Scores, Sequences
from warpnet.core.ops import Linear, Recall, Sample
from warpnet.core.paging import Cache, Histories, PagedKV
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.layers import Head, Projection


@dataclass(frozen=True)
class DecoderBlock:
    """Self-attention, then a two-layer MLP. Each reads the stream through a norm, and adds to it."""

    attention_norm: Norm
    qkv: Projection
    out: Projection
    mlp_norm: Norm
    up: Projection
    down: Projection
    scale: float | None = None
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def __call__(self, stream: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        stream = add_to_stream(stream, self.out, attend(read_stream(stream, self.attention_norm, self.qkv)))
        return add_to_stream(stream, self.down, read_stream(stream, self.mlp_norm, self.up))


def read_stream(stream: Tensor, norm: Norm, layer: Projection) -> Tensor:
    """`layer` of the normalised stream."""
    return Linear(stream, layer.weight, layer.bias, layer.activation, None, layer.gated, norm).run()


def add_to_stream(stream: Tensor, layer: Projection, x: Tensor) -> Tensor:
    """The stream plus `layer` of `x`."""
    return Linear(x, layer.weight, layer.bias, residual=stream, dtype="float32").run()


@dataclass(frozen=True)
class DecoderNetwork:
    """Token ids to hidden states, logits or next tokens. The caller keeps ids and lengths within the limits here."""

    word_table: Matrix
    vocabulary_head: Matrix | None
    """The word table itself where the two are tied, and None in a checkpoint that cannot generate."""
    heads: Heads
    blocks: tuple[DecoderBlock, ...]
    final_norm: Norm
    hidden_norm: Norm
    """`final_norm` in float32."""
    head: Head | None
    """The classifier of a checkpoint that labels sequences."""
    max_tokens: int
    causal: bool = True
    padding_id: int | None = None
    position_table: Tensor | None = None
    rotary_table: Tensor | None = None
    short_tokens: int | None = None
    """As `rope.Rope`'s."""
    quantize: str | None = None
    head_correction: Tensor | None = None
    """Added to the logits of a quantised head."""
    stored: Mapping[str, Tensor | Array] = field(default_factory=dict, repr=False, compare=False)
    """What a save of a quantised network writes, by name."""

    type_vocab_size = 1

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self.word_table.shape[0]

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state."""
        return self.word_table.shape[1]

    @property
    def layers(self) -> int:
        """The number of blocks, each of which has keys and values in a cache."""
        return len(self.blocks)

    @property
    def has_head(self) -> bool:
        """Whether the network gives logits over the vocabulary, and so can generate."""
        return self.vocabulary_head is not None

    def position_offset(self, length: int) -> int:
        """What to add to the positions of a sequence this long in all. Keys cached under another offset are stale."""
        return self.short_tokens if self.short_tokens is not None and length > self.short_tokens else 0

    def positions(self, ids: Array, lengths: Sequence[int]) -> Array | None:
        """The positions of concatenated sequences, or None if each simply counts from 0."""
        if not self.position_offset(max(lengths)):
            return None
        return np.concatenate([np.arange(length) + self.position_offset(length) for length in lengths])

    def encode(self, batch: Batch) -> Tensor:
        """Last hidden states, float32 `[T, hidden_size]`, without a cache."""
        return ops.Normalize(self._uncached(batch), self.hidden_norm).run()

    def logits(self, batch: Batch) -> Tensor:
        """The logits after every token, float32 `[T, vocab_size]`, without a cache."""
        return self._logits(self._uncached(batch))

    def step(self, ids: Tensor, positions: Tensor, cache: Cache, histories: Histories) -> Tensor:
        """Add a step's tokens to the cache and sample each sequence's next, as int32 `[sequences.count]`."""
        return Sample(self.step_logits(ids, positions, cache, histories), cache, histories).run()

    def step_logits(self, ids: Tensor, positions: Tensor, cache: Cache, histories: Histories) -> Tensor:
        """As `step`, but gives the logits that it would sample from, float32 `[sequences.count, vocab_size]`."""

        def attend(layer: int, block: DecoderBlock, qkv: Tensor) -> Tensor:
            rotation = self._rotation(block, positions)
            return ops.Attention(
                (qkv,),
                self.heads,
                histories.sequences,
                Scores(block.scale, True, block.window),
                rotation,
                PagedKV(cache.keys_values, layer, histories),
            ).run()

        stream = self.embed(Recall(ids, cache, histories).run(), positions)
        for layer, block in enumerate(self.blocks):
            stream = block(stream, partial(attend, layer, block))
        return self._logits(stream if histories.decoding else ops.Pool(stream, histories.sequences, ("last",)).run())

    def _uncached(self, batch: Batch) -> Tensor:
        stream = self.embed(batch.ids, batch.positions)
        for block in self.blocks:
            stream = block(stream, partial(self.attend, block, batch.positions, batch.sequences))
        return stream

    def attend(self, block: DecoderBlock, positions: Tensor, sequences: Sequences, qkv: Tensor) -> Tensor:
        """A block's attention without a cache."""
        if rotation := self._rotation(block, positions):
            qkv = ops.Rotary(qkv, self.heads, rotation).run()
        return ops.Attention((qkv,), self.heads, sequences, Scores(block.scale, self.causal, block.window)).run()

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The stream before the first block."""
        tables = (self.word_table, ids), (self.position_table, positions)
        return ops.Embed(tuple((table, rows) for table, rows in tables if table is not None), dtype="float32").run()

    def _rotation(self, block: DecoderBlock, positions: Tensor) -> Rotation | None:
        table = self.rotary_table
        return None if table is None else Rotation(positions, table, block.query_norm, block.key_norm)

    def _logits(self, stream: Tensor) -> Tensor:
        if self.vocabulary_head is None:
            raise UnsupportedError("this checkpoint has no language-model head (lm_head.weight); use it with embed")
        return Linear(
            stream, self.vocabulary_head, self.head_correction, pre_norm=self.final_norm, dtype="float32"
        ).run()
