"""The formats of quantised matrices, one in each file."""

from warpnet.core.operands import WeightFormat
from warpnet.formats.int4 import INT4
from warpnet.formats.int8 import INT8

FORMATS: dict[str, WeightFormat] = {form.name: form for form in (INT8, INT4)}

__all__ = ["FORMATS", "INT4", "INT8"]
