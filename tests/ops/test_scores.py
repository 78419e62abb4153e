"""Attention with wide heads, soft caps and sinks."""

import pytest

from tests.ops.cases import check_packed_attention
from tests.ops.decoder_cases import check_cached_attention

OPTIONS = [(256, None, False), (512, 3.0, True), (64, 2.0, False), (64, None, True), (136, 50.0, True)]


@pytest.mark.parametrize(("size", "cap", "sinks"), OPTIONS)
def test_packed_and_cached(size, cap, sinks):
    options = {"heads": (4, 2), "size": size, "cap": cap, "sinks": sinks}
    check_packed_attention("cpu", "float32", [70, 1, 9], causal=True, window=20, **options)
    check_cached_attention("cpu", "float32", [(70, 1), (0, 1), (60, 9)], fraction=0.25, norms=True, **options)
