"""Runs an image network on pictures."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from warpnet.core.backend import Backend
from warpnet.core.batch import round_up
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError
from warpnet.models import ImageNetwork
from warpnet.tasks.encode import threads
from warpnet.tasks.encode.pipeline import Job, Pipeline
from warpnet.tasks.encode.request import Outputs, Request, Result, collection
from warpnet.tasks.layout import Layout
from warpnet.tasks.media.pixels import Processor, is_one_image

_EXPECTED = "an image (a path, bytes, a Pillow image or an array) or a list of them"


def _forward(
    network: ImageNetwork, outputs: Outputs, affine: dict[str, tuple[Tensor, Tensor]], output: str, pixels: Tensor
) -> Tensor:
    classifies = output in ("logits", "probabilities") and outputs["logits"] is network.head
    embeds = output in ("vectors", "unit vectors") and getattr(outputs["vectors"], "embedder", None)
    reader = network.head if classifies else network.embedder if embeds else None
    # With two images, gathering the class tokens would cost what it saves.
    first_only = reader is not None and reader.pooling == "first" and pixels.shape[0] > 2
    return outputs[output](*network.encode(pixels, *affine[pixels.dtype], first_only=first_only))


class ImageEncoder:
    """An image network with its processor."""

    def __init__(
        self,
        layout: Layout,
        network: ImageNetwork,
        outputs: Outputs,
        backend: Backend,
        dtype: str,
        most_bytes: int | None,
    ) -> None:
        self._processor = processor = Processor.read(layout.transformer, network.image_size, network.channels)
        size = processor.shape[:2]
        self.max_length = self.positions = network.tokens(size)
        self._backend = backend
        upload, ones = partial(backend.upload, lasting=True), np.ones_like(processor.scale)
        # Float pixels come only from `forward`, and are normalised already.
        affine = {
            "uint8": (upload(processor.scale), upload(processor.offset)),
            "float32": (upload(ones), upload(0 * ones)),
        }
        self._pipeline = Pipeline(backend, partial(_forward, network, outputs, affine), dtype, network, most_bytes)
        most = max(1, self._pipeline.budget // network.batch_tokens(size))
        self._batch_size = 1 << (most.bit_length() - 1)

    def run(self, inputs: Any, request: Request) -> Result:
        """The requested output of one image or of a collection."""
        if request.prompt and not request.prompt_is_default:
            raise InputError("a prompt applies to texts, and this model takes images")
        images, single = _listed(inputs)
        count, jobs = len(images), self._jobs(images, request.output)
        if 0 < count <= self._batch_size and not request.progress:
            (job,) = jobs
            return Result(self._pipeline.run(job.settings, job.array, count), single)
        return Result(self._pipeline.gather(jobs, count, request.width, request.progress), single)

    def forward(self, inputs: Any) -> tuple[Tensor, int]:
        """The hidden states of normalised float pixels, channels first, or of images. No input is ever cut."""
        images, single = _listed(inputs)
        if not len(images):
            raise InputError("forward needs at least one image")
        if isinstance(images, np.ndarray) and images.dtype.kind not in "iub":
            height, width, channels = self._processor.shape
            if images.shape[1:] != (channels, height, width) or images.dtype.kind == "c":
                raise InputTypeError(
                    f"forward takes real pixel values of shape {channels, height, width} or a batch of them, "
                    f"got {images.dtype} {images.shape[single:]}"
                )
            pixels = images.transpose(0, 2, 3, 1).astype(np.float32, copy=False)
        else:
            pixels = np.stack([self._processor.prepare(index, image) for index, image in enumerate(images)])
        hidden = self._pipeline.run("hidden", self._padded(pixels), len(pixels), rows_each=self.positions)
        hidden = hidden.reshape(len(pixels), self.positions, -1)
        return self._backend.upload(hidden[0] if single else hidden), 0

    def _jobs(self, images: Sequence[Any] | Array, output: str) -> Generator[Job, None, None]:
        processor, size = self._processor, self._batch_size
        starts = range(0, len(images), size)
        if processor.is_ready(images, leading_axes=1) or all(map(processor.is_ready, images)):
            for start in starts:
                yield self._job(start, images[start : start + size], output)
        elif len(images) == 1:
            yield self._job(0, processor.prepare(0, images[0])[None], output)
        else:
            cores = threads.cores()
            prepared = threads.ahead(lambda item: processor.prepare(*item), enumerate(images), cores, size + cores)
            with closing(prepared):
                for start in starts:
                    yield self._job(start, list(islice(prepared, size)), output)

    def _job(self, start: int, images: Sequence[Array] | Array, output: str) -> Job:
        return Job(np.arange(start, start + len(images)), output, self._padded(images))

    def _padded(self, images: Sequence[Array] | Array) -> Array:
        """One contiguous batch, of a size that a GPU has few of. An array that is one already is not copied."""
        count = len(images)
        room = round_up(count) if self._backend.traits.pads_to_buckets else count
        if room == count and (count == 1 or isinstance(images, np.ndarray)):
            return np.ascontiguousarray(images[0][None] if count == 1 else images)
        batch = np.empty((room, *images[0].shape), images[0].dtype)
        np.stack(list(images), out=batch[:count])
        batch[count:] = 0
        return batch


def _listed(inputs: Any) -> tuple[Sequence[Any] | Array, bool]:
    """The images, and whether `inputs` was a single one."""
    if is_one_image(inputs):
        return [inputs], True
    images = collection(inputs, _EXPECTED)
    if isinstance(images, np.ndarray) and images.ndim < 4 and images.shape != (0,):
        return images[None], True
    return images, False
