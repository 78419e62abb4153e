"""Whole networks: an input stage, the shared encoder and perhaps a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.batch import Batch
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.models.layers import Encoder, Head, Projection


@dataclass(frozen=True)
class TextNetwork:
    """Token ids to last hidden states. The caller keeps ids, types and lengths within the limits given here."""

    word_table: Tensor
    position_table: Tensor | None
    type_table: Tensor | None
    embedding_norm: Norm
    encoder: Encoder
    head: Head | None
    max_tokens: int
    padding_position: int | None = None
    """Set where positions follow RoBERTa's rule; it is also the id of the padding token."""

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self.word_table.shape[0]

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state."""
        return self.word_table.shape[1]

    @property
    def type_vocab_size(self) -> int:
        """The number of token types. With only one, a batch's types are not read."""
        return 1 if self.type_table is None else self.type_table.shape[0]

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

    def encode(self, batch: Batch) -> Tensor:
        """Last hidden states, `[T, hidden_size]`."""
        tables = (self.word_table, batch.ids), (self.position_table, batch.positions), (self.type_table, batch.types)
        lookups = tuple((table, ids) for table, ids in tables if table is not None)
        return self.encoder(ops.Embed(lookups, self.embedding_norm).run(), batch.sequences, batch.positions)


@dataclass
class ImageNetwork:
    """Images of one size to last hidden states: the class token's, then one for each patch."""

    image_size: tuple[int, int]
    """Height and width."""
    channels: int
    patch_size: int
    projection: Projection
    additions: Array
    """What each of an image's rows gains: its position, and the class token or the projection's bias."""
    encoder: Encoder
    head: Head | None
    _repeated_additions: Tensor | None = None

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state."""
        return int(self.additions.shape[1])

    @property
    def tokens_per_image(self) -> int:
        """The hidden states that one image gives."""
        return len(self.additions)

    def encode(
        self, pixels: Tensor, scale: Tensor, offset: Tensor, *, first_only: bool = False
    ) -> tuple[Tensor, Sequences]:
        """Hidden states `[S * tokens_per_image, hidden_size]` of `pixels * scale + offset`; or only the class tokens'.

        `pixels` is uint8 or float32 `[S, height, width, channels]`; `scale` and `offset` are float32 `[channels]`.
        """
        expected = (*self.image_size, self.channels)
        if pixels.shape[1:] != expected or not pixels.shape[0]:
            raise InputError(f"the model takes images of height, width and channels {expected}, got {pixels.shape}")
        sequences = Sequences(pixels.shape[0])
        patches = ops.Patches(pixels, self.patch_size, scale, offset, self.projection.weight.dtype).run()
        x = self.projection(patches, self._residual(sequences.count, pixels._backend))
        return self.encoder(x, sequences, first_only=first_only), sequences

    def _residual(self, images: int, backend: Backend) -> Tensor:
        """`additions` once for each image. As a constant it costs no pass of its own, and batch sizes share it."""
        rows, repeated = images * self.tokens_per_image, self._repeated_additions
        if repeated is None or repeated.shape[0] < rows:
            array = np.tile(self.additions, (1 << (images - 1).bit_length(), 1))
            repeated = self._repeated_additions = backend.upload(array, lasting=True)
        return repeated.rows(0, rows)
