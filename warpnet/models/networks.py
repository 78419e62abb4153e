"""What tasks may ask of a network, and the kind that encodes texts. `images` and `decoder` have the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from warpnet.core import ops
from warpnet.core.batch import Batch
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.layers import Block, Embedding, Forward, Head, Projection, normalize, run_blocks
from warpnet.models.token_heads import TokenHeads

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Embedder:
    """A family's own way from hidden states to one float32 vector for each sequence."""

    pooling: str
    norm: Norm | None = None
    projection: Projection | None = None

    def __call__(self, hidden: Tensor, sequences: Sequences) -> Tensor:
        x = normalize(ops.Pool(hidden, sequences, (self.pooling,)).run(), self.norm)
        return x if self.projection is None else self.projection.in_float32(x)


@dataclass(frozen=True, kw_only=True, eq=False)
class Network:
    """A stack of blocks, and what it offers. The caller keeps its inputs within the limits given here."""

    blocks: tuple[Block, ...]
    final_norm: Norm | None = None
    head: Head | None = None
    """The classifier of a checkpoint that labels whole inputs."""
    embedder: Embedder | None = None
    """Gives `embed`'s vectors, unless sentence-transformers' modules say otherwise."""
    lm_head: Projection | None = None
    """Gives logits over the vocabulary, in a checkpoint that can generate."""
    logit_scale: float = 1.0
    """What the `lm_head`'s product with a hidden state is multiplied by. `final_norm` includes it."""
    logit_cap: float | None = None
    """A soft cap: each of the `lm_head`'s logits x becomes `cap * tanh(x / cap)`."""
    token_heads: TokenHeads = field(default_factory=lambda: TokenHeads({}))
    """An encoder's heads that tag tokens, answer questions or fill masks."""
    causal: bool = False
    """Whether a token sees only those before it."""

    hears = False
    """Whether it is a `SpeechNetwork`, whose module other models need not import."""

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state."""
        return self.blocks[0].attention.out.weight.shape[0]

    def capped(self, logits: Tensor) -> Tensor:
        """`logits` after the `logit_cap`, if there is one."""
        cap = self.logit_cap
        return logits if cap is None else ops.Map(logits, "multiply", 1 / cap, "tanh").run() * cap

    @cached_property
    def weight_bytes(self) -> int:
        """The memory that its tensors take."""
        return sum(tensor.nbytes for tensor in set(parts_of(self, Tensor)))

    @cached_property
    def scratch_bytes_per_token(self) -> int:
        """A bound on a pass's temporaries: the widest projection's input and output, and the residual, in float32."""
        from warpnet.models.layers.experts import Mixture

        widest = max(sum(projection.weight.shape) for projection in parts_of(self.blocks, Projection))
        for mixture in parts_of(self.blocks, Mixture):
            widest = max(widest, mixture.router.active * (2 * self.hidden_size + mixture.down.shape[1]))
        return 4 * (widest + 2 * self.hidden_size)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextNetwork(Network):
    """Token ids to last hidden states."""

    embedding: Embedding
    max_tokens: int
    padding_position: int | None = None
    """Set where positions follow RoBERTa's rule; it is also the id of the padding token."""
    padding_id: int | None = None
    """Set where the head reads the last token that is not this one."""

    needs_special_tokens = True
    """Whether it was trained only on sequences that its tokenizer had marked, as with [CLS] and [SEP]."""

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self.embedding.tokens.shape[0]

    @property
    def type_vocab_size(self) -> int:
        """The number of token types. With only one, a batch's types are not read."""
        return 1 if self.embedding.types is None else self.embedding.types.shape[0]

    def positions(self, ids: Array, lengths: Sequence[int]) -> Array | None:
        """The positions of concatenated sequences, or None if each simply counts from 0.

        RoBERTa's rule counts from the padding id plus one, and gives that id itself to a padding token.
        """
        padding = self.padding_position
        if padding is None:
            return None
        real = ids != padding
        counts: Array = real.cumsum(dtype=np.int32)
        if len(lengths) > 1:
            before = np.concatenate(([0], counts))[np.cumsum(lengths) - lengths]
            counts -= np.repeat(before, lengths)
        counts *= real
        counts += padding
        return counts

    def stream(self, ids: Tensor, forward: Forward, types: Tensor | None = None) -> Tensor:
        """The residual stream after the last block."""
        return run_blocks(self.blocks, self.embedding(ids, forward.positions, types), forward)

    def encode(self, batch: Batch) -> Tensor:
        """Last hidden states, `[T, hidden_size]`."""
        return normalize(self._stream_of(batch), self.final_norm)

    def logits(self, batch: Batch) -> Tensor:
        """The logits after every token, float32 `[T, vocab_size]`."""
        return self.logits_of(self._stream_of(batch))

    def logits_of(self, stream: Tensor) -> Tensor:
        """Float32 logits over the vocabulary for these rows of the residual stream."""
        if self.lm_head is None:
            raise UnsupportedError("this checkpoint has no language-model head (lm_head.weight); use it with embed")
        return self.capped(self.lm_head(stream, pre_norm=self.final_norm, dtype="float32"))

    def _stream_of(self, batch: Batch) -> Tensor:
        return self.stream(batch.ids, Forward(batch.sequences, batch.positions), batch.types)


def parts_of(value: object, kind: type[_Part]) -> Iterator[_Part]:
    """Every object of this kind in some layers."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from parts_of(item, kind)
    elif is_dataclass(value):
        yield from parts_of(tuple(getattr(value, part.name) for part in fields(value)), kind)
