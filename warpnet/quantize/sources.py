"""The weight sources of quantised decoders: one reads what `Model.save` wrote, and one quantises a checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from warpnet.backends.numpy import CPU
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import Matrix, Quantized, WeightFormat
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.models.sources import TABLE_FORMAT, Wanted, WeightSource, WrappingSource, bytes_to_quantize


class SavedSource(WrappingSource):
    """Reads matrices that are stored in `format` already."""

    format: WeightFormat

    def __init__(self, inner: WeightSource, format: WeightFormat) -> None:
        super().__init__(inner)
        self.format = format

    def matrix(self, wanted: Wanted) -> Matrix:
        format = TABLE_FORMAT if wanted.table else self.format
        data = self.upload(self.weights.quantized(wanted.name, format.data_shape(wanted.shape)))
        return Quantized(data, wanted.shape, format, wanted.dtype)

    def needed_bytes(self, dtype: str) -> int:
        return sum(
            x.size * (1 if x.dtype == np.uint8 else NUMPY[dtype].itemsize) for x in self.weights.unread().values()
        )


class Original(NamedTuple):
    """Where a quantised matrix comes from. `read` puts it on the device unquantised."""

    name: str
    read: Callable[[], Tensor]


class QuantizingSource(WrappingSource):
    """Quantises the token embedding and the LM head at once. Any other matrix has no data until it is `fit`."""

    format: WeightFormat

    def __init__(self, inner: WeightSource, format: WeightFormat) -> None:
        super().__init__(inner)
        self.format = format
        self.originals: dict[Quantized, Original] = {}
        self.deferred: list[Quantized] = []
        self.sets_aside = False
        """Whether finished matrices wait on the host, since they are to be split and may not fit on one GPU."""

    def matrix(self, wanted: Wanted) -> Matrix:
        for name, shape in wanted.parts.items():
            self.weights.claim(name, shape)
        format = TABLE_FORMAT if wanted.table else self.format
        data = Tensor(format.data_shape(wanted.shape), "uint8", self.backend, None)
        matrix = Quantized(data, wanted.shape, format, wanted.dtype)
        original = self.originals[matrix] = Original(wanted.name, partial(self.inner.tensor, wanted))
        if wanted.table:
            self.fit(matrix, original.read())
        else:
            self.deferred.append(matrix)
        return matrix

    def fit(self, matrix: Quantized, values: Tensor, importance: Array | None = None) -> None:
        """Give `matrix` the data that is closest to `values`. Without an `importance`, all columns count alike.

        For a stack of experts, `importance` may have a row for each.
        """
        if importance is not None and importance.ndim == 2:
            rows = matrix.shape[0] // len(importance)
            if rows % matrix.format.block_rows:
                return self.fit(matrix, values, importance.mean(0))
            parts = (
                Quantize(values.rows(index * rows, (index + 1) * rows), matrix.format, self.backend.upload(own))
                for index, own in enumerate(importance)
            )
            data = self.backend.upload_parts(matrix.data.shape, "uint8", (part.run().numpy() for part in parts))
            matrix.data._memory = data._memory
            return
        costs = None
        if matrix.format.calibrated:
            costs = self.backend.upload(np.ones(matrix.shape[1], np.float32) if importance is None else importance)
        matrix.data._memory = Quantize(values, matrix.format, costs).run()._memory
        self.settle(matrix)

    def finish(self, matrix: Quantized) -> None:
        """Hear that calibration will neither fit nor read `matrix` again."""
        if self.sets_aside:
            matrix.data._memory, matrix.data._backend = matrix.data.numpy().reshape(-1), CPU

    def needed_bytes(self, dtype: str) -> int:
        return bytes_to_quantize(self.weights, self.format, dtype)


class KeepingSource(WrappingSource):
    """Collects in `stored` all that a save must write: each quantised matrix's data, and other tensors as they came."""

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.stored: dict[str, Tensor | Array] = {}

    def tensor(self, wanted: Wanted) -> Tensor:
        self.stored.update({name: self.weights.copy(name, shape) for name, shape in wanted.parts.items()})
        return self.inner.tensor(wanted)

    def matrix(self, wanted: Wanted) -> Matrix:
        matrix = self.inner.matrix(wanted)
        self.stored[wanted.name] = matrix.data if isinstance(matrix, Quantized) else matrix
        return matrix
