"""What tasks may ask of a network that takes images, and the kind that cuts them into patches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.core.operands import Norm, Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.models.layers import Forward, Projection, normalize, run_blocks
from warpnet.models.networks import Network, TextNetwork

Size = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TextTower(TextNetwork):
    """Embeds texts in the space of an image network, from the last state of a sequence that `prepare` has made."""

    prepare: Callable[[list[int], int | None], list[int]]
    """From a text's ids, and the tokenizer's padding token if there is one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageNetwork(Network):
    """Images to last hidden states, equally many for each."""

    image_size: Size | None
    """None if it takes any, so that the checkpoint's processor decides."""
    channels: int
    text: TextTower | None = None

    def tokens(self, size: Size) -> int:
        """The hidden states that one image gives."""
        raise NotImplementedError

    def batch_tokens(self, size: Size) -> int:
        """What one image counts for in a batch's budget."""
        return self.tokens(size)

    def encode(
        self, pixels: Tensor, scale: Tensor, offset: Tensor, *, first_only: bool = False
    ) -> tuple[Tensor, Sequences]:
        """Hidden states `[S * tokens, hidden_size]` of `pixels * scale + offset`; or only each image's first.

        `pixels` is uint8 or float32 `[S, height, width, channels]`; `scale` and `offset` are float32 `[channels]`.
        """
        expected = (*(self.image_size or pixels.shape[1:3]), self.channels)
        if pixels.shape[1:] != expected or not pixels.shape[0]:
            raise InputError(f"the model takes images of height, width and channels {expected}, got {pixels.shape}")
        return self.states(pixels, scale, offset, first_only), Sequences(pixels.shape[0])

    def states(self, pixels: Tensor, scale: Tensor, offset: Tensor, first_only: bool) -> Tensor:
        """`encode`'s, for pixels that have been checked."""
        raise NotImplementedError


class PatchAdditions:
    """What each of an image's rows gains: its position, and the class token or the projection's bias."""

    def __init__(self, rows: Callable[[Size], Array]) -> None:
        self._rows = rows
        self._repeated: dict[Size, tuple[int, Tensor]] = {}

    def repeated(self, images: int, grid: Size, backend: Backend) -> Tensor:
        """The rows of a grid of patches, once for each image. As a constant it costs no pass, and batches share it."""
        copies, repeated = self._repeated.get(grid, (0, None))
        if repeated is None or copies < images:
            copies = 1 << (images - 1).bit_length()
            repeated = backend.upload(np.tile(self._rows(grid), (copies, 1)), lasting=True)
            self._repeated[grid] = copies, repeated
        return repeated.rows(0, repeated.shape[0] // copies * images)


@dataclass(frozen=True, kw_only=True, eq=False)
class PatchNetwork(ImageNetwork):
    """A transformer, whose hidden states are the class token's, if it has one, then one for each patch."""

    patch_size: int
    projection: Projection
    additions: PatchAdditions
    first_norm: Norm | None = None
    class_token: bool = True

    def tokens(self, size: Size) -> int:
        if min(size) < self.patch_size:
            raise InputError(
                f"images of {size[0]} x {size[1]} pixels are smaller than the patch_size, {self.patch_size}"
            )
        return self.class_token + (size[0] // self.patch_size) * (size[1] // self.patch_size)

    def states(self, pixels: Tensor, scale: Tensor, offset: Tensor, first_only: bool) -> Tensor:
        (images, height, width, _), sequences = pixels.shape, Sequences(pixels.shape[0])

        def class_tokens(rows: Tensor) -> Tensor:
            return ops.Pool(rows, sequences, ("first",)).run().to(dtype=rows.dtype)

        patches = ops.Patches(pixels, self.patch_size, scale, offset, self.projection.weight.dtype).run()
        if not self.class_token:
            patches = patches.reshape(images, -1, patches.shape[1])[:, 1:].flatten(0, 1)
        grid = height // self.patch_size, width // self.patch_size
        x = self.projection(patches, residual=self.additions.repeated(images, grid, pixels._backend))
        forward = Forward(sequences, keep=class_tokens if first_only else None)
        return normalize(run_blocks(self.blocks, normalize(x, self.first_norm), forward), self.final_norm)
