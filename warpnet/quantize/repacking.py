"""Puts off the repacking of matrices, so that a checkpoint whose tensors do not fit its settings is refused at once."""

from collections.abc import Callable

from warpnet.core.dtypes import Array
from warpnet.core.operands import Quantized, WeightFormat
from warpnet.core.tensor import Tensor
from warpnet.models.sources import Wanted, WeightSource, WrappingSource


class RepackingSource(WrappingSource):
    """A quantised matrix has no data until `repack`, unless the source repacks `at_once`."""

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.at_once = False
        self._waiting: list[tuple[Quantized, Callable[[], Array]]] = []

    def deferred(
        self, wanted: Wanted, format: WeightFormat, make_data: Callable[[], Array], order: Tensor | None = None
    ) -> Quantized:
        """The matrix whose data `make_data` will give."""
        if self.at_once:
            return Quantized(self.upload(make_data()), wanted.shape, format, wanted.dtype, order)
        data = Tensor(format.data_shape(wanted.shape), "uint8", self.backend, None)
        matrix = Quantized(data, wanted.shape, format, wanted.dtype, order)
        self._waiting.append((matrix, make_data))
        return matrix

    def repack(self) -> None:
        """Give each matrix its data."""
        for matrix, make_data in self._waiting:
            matrix.data._memory = self.upload(make_data())._memory
            self.settle(matrix)
