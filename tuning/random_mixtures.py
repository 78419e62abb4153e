"""Mixtures of experts with random weights, which are made on the GPU: a checkpoint of 61 GB would be slow to write."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tuning.synthetic_network import RandomSource
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.cuda.launch import address
from warpnet.core import dtypes
from warpnet.core.operands import Matrix, Quantized
from warpnet.core.ops import Quantize
from warpnet.core.tensor import Tensor
from warpnet.formats import FORMATS
from warpnet.formats.mxfp4 import BLOCK, MXFP4, Blocks
from warpnet.models.sources import Wanted

# What each model's config.json has that is not its family's default.
CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "Qwen3-30B-A3B": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
        **{"vocab_size": 151936, "rope_theta": 1e6, "max_position_embeddings": 40960},
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "vocab_size": 201088},
}

_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix start at the same place in the noise
_PERIOD_ROWS = 16 * 67  # of a quantised matrix
_EMBEDDING_GAIN = 800.0


class MixtureSource(RandomSource):
    """Gives matrices in `form`, which is "bfloat16" or a format. As in gpt-oss, only experts are ever in "mxfp4".

    The token embedding outweighs what the layers add to it. Otherwise tokens would grow alike, and choose alike.
    """

    def __init__(self, backend: CudaBackend, form: str) -> None:
        super().__init__(backend)
        noise = 0.02 * np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
        self._form, self._twice = form, backend.upload(dtypes.convert(np.tile(noise, 2), "bfloat16"))
        self._periods: dict[int, Tensor] = {}
        self.weights._arrays["lm_head.weight"] = np.zeros(0)  # so that a family asks for one

    def tensor(self, wanted: Wanted) -> Tensor:
        start = zlib.crc32(wanted.name.encode()) % _PERIOD
        self._noise["bfloat16"] = self._twice.rows(start, start + _PERIOD)
        values = super().tensor(wanted)
        return values * _EMBEDDING_GAIN if wanted.name.startswith("embed") else values

    def matrix(self, wanted: Wanted) -> Matrix:
        if self._form == "bfloat16" or (self._form == "mxfp4" and ".experts." not in wanted.name):
            return self.tensor(wanted)
        if wanted.table:
            return Quantized(
                Quantize(self.tensor(wanted), FORMATS["int8"]).run(), wanted.shape, FORMATS["int8"], wanted.dtype
            )
        return self.stack(*wanted.shape)

    def stack(self, rows: int, columns: int) -> Matrix:
        """A new matrix in `form`."""
        if self._form == "bfloat16":
            return self.random((rows, columns), "bfloat16")
        format, gpu = FORMATS.get(self._form, MXFP4), self.backend.gpu
        if columns not in self._periods:
            self._periods[columns] = self._period(columns)
        with gpu.active():
            period, data = self._periods[columns], self.backend.empty(format.data_shape((rows, columns)), "uint8")
            for start in range(0, data.nbytes, period.nbytes):
                size = min(period.nbytes, data.nbytes - start)
                gpu.copy(address(data) + start, address(period), size, gpu.current_stream())
        return Quantized(data, (rows, columns), format, "bfloat16")

    def _period(self, columns: int) -> Tensor:
        if self._form == "mxfp4":
            pairs = np.random.default_rng(0).integers(256, size=(_PERIOD_ROWS, columns // 2), dtype=np.uint8)
            return self.backend.upload(
                MXFP4.encode(Blocks(pairs, np.full((_PERIOD_ROWS, columns // BLOCK), 120, np.uint8)))
            )
        format = FORMATS[self._form]
        importance = self.backend.upload(np.ones(columns, np.float32)) if format.calibrated else None
        return Quantize(self.random((_PERIOD_ROWS, columns), "bfloat16"), format, importance).run()
