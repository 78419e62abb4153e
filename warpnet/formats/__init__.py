"""The formats of quantised matrices, one in each file."""

from warpnet.core.operands import WeightFormat
from warpnet.formats.fp8 import FP8
from warpnet.formats.int4 import INT4
from warpnet.formats.int8 import INT8

FORMATS: dict[str, WeightFormat] = {form.name: form for form in (INT8, INT4, FP8)}

__all__ = ["FORMATS", "FP8", "INT4", "INT8"]
