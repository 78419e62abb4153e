"""Runs a model that embeds both texts and images, in one space."""

import os
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError, WarpNetError, WarpNetWarning
from warpnet.models.images import TextTower
from warpnet.tasks.encode.images import ImageEncoder
from warpnet.tasks.encode.pipeline import Job
from warpnet.tasks.encode.request import Outputs, Request, Result, collection
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import Layout
from warpnet.tasks.media.pixels import is_one_image
from warpnet.tasks.text.loading import PendingTokenizer
from warpnet.tasks.text.token_ids import read_ids
from warpnet.tasks.text.tokenizer import Encoded, Encoding, TokenList

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_EXPECTED = "a text, an image, or a list of them"


class TextAndImageEncoder(TextEncoder):
    """The encoder of the text tower, which hands images on to theirs."""

    def __init__(
        self,
        layout: Layout,
        tokenizer: PendingTokenizer,
        tower: TextTower,
        outputs: Outputs,
        backend: Backend,
        dtype: str,
        most_bytes: int | None,
        images: ImageEncoder,
    ) -> None:
        if layout.modules:
            raise UnsupportedError(
                f"{layout.transformer.folder}: no module may follow CLIP or SigLIP; remove modules.json"
            )
        super().__init__(layout, tokenizer, tower, outputs, backend, dtype, most_bytes)
        self._tower, self._images = tower, images
        name = self.tokenizer and self.tokenizer.options.special_tokens.get("pad_token")
        self._padding = self.tokenizer.token_id(name) if self.tokenizer and name else None

    def run(self, inputs: Any, request: Request) -> Result:
        """The vector of one input, or of each in a collection that may hold both kinds."""
        if request.per_token:
            raise UnsupportedError("this model has one vector for each text or image, and none for a token; use embed")
        if isinstance(inputs, str) or is_one_image(inputs) or _holds_pixels(inputs):
            return (self._images.run if _is_image(inputs, request) else super().run)(inputs, request)
        items = collection(inputs, _EXPECTED)
        are_images = np.array(
            [] if isinstance(items, np.ndarray) else [_is_image(item, request) for item in items], bool
        )
        if not are_images.any():
            return super().run(items, request)
        rows, lengths, cut = np.empty((len(items), request.width), np.float32), np.zeros(len(items), int), 0
        for run, indices in (self._images.run, np.flatnonzero(are_images)), (super().run, np.flatnonzero(~are_images)):
            try:
                result = run([items[index] for index in indices], request)
            except WarpNetError as error:
                raise _renumbered(error, indices) from None
            rows[indices], lengths[indices], cut = result.rows, result.lengths or 0, cut + result.cut
        return Result(rows, False, cut, lengths.tolist())

    def forward(self, inputs: Any) -> tuple[Tensor, int]:
        """The hidden states of the text tower for a text or token ids, and otherwise those of the image tower."""
        items = inputs if isinstance(inputs, list | tuple) else [inputs]
        if any(not isinstance(item, str) and (is_one_image(item) or _holds_pixels(item)) for item in items):
            return self._images.forward(inputs)
        return super().forward(inputs)

    def _is_one_batch(self, lengths: list[int], request: Request) -> bool:
        return False  # the lengths are not yet those that the tower takes

    def _run_ids(self, sequences: Sequence[Any] | Array, request: Request) -> Array:
        ids, lengths = read_ids(sequences, self.vocab_size, request.max_length or self.positions)
        return self.run_rows(
            [TokenList(row.tolist()) for row in np.split(ids, np.cumsum(lengths[:-1], dtype=int))], request
        )

    def _takes_types(self, request: Request) -> bool:
        return False

    def _jobs(
        self,
        chunks: Generator[Encoded, None, None],
        tally: Callable[[tuple[int, list[int]]], None],
        with_types: bool,
        request: Request,
        skip: int,
    ) -> Generator[Job, None, None]:
        def prepared() -> Generator[Encoded, None, None]:
            with closing(chunks):
                for chunk in chunks:
                    tally((chunk.cut, chunk.lengths))
                    rows: list[Encoding] = [
                        TokenList(self._tower.prepare(row.ids, self._padding)) for row in chunk.rows
                    ]
                    yield Encoded(rows, list(map(len, rows)), chunk.cut)

        return super()._jobs(prepared(), lambda _: None, with_types, request, skip)


def _holds_pixels(value: Any) -> bool:
    """Whether `value` is an array of one image or several. Token ids have one axis or two, and are wider than bytes."""
    axes, dtype = len(getattr(value, "shape", ())), str(getattr(value, "dtype", ""))
    return axes > 2 or (axes == 2 and (dtype.endswith(("uint8", "bool")) or "float" in dtype))


def _is_image(item: Any, request: Request) -> bool:
    if not isinstance(item, str):
        return is_one_image(item) or _holds_pixels(item)
    if request.strings != "auto" or not item[-5:].lower().endswith(_IMAGE_SUFFIXES):
        return request.strings == "paths"
    if not (found := os.path.isfile(item)):
        message = "a text ends like the name of an image but names no file, so it is embedded as a text"
        warnings.warn(f"{message}; say which you mean with strings='texts' or 'paths'", WarpNetWarning, stacklevel=2)
    return found


def _renumbered(error: WarpNetError, indices: Array) -> WarpNetError:
    """An error about one of some inputs, with that input's index among all of them."""
    if (index := getattr(error, "index", None)) is None:
        return error
    return blame(type(error), int(indices[index]), vars(error)["reason"])
