import pytest

from warpnet.profiler import ceilings, timing
from warpnet.profiler.cpu import CpuTimer


@pytest.fixture(autouse=True)
def quick(monkeypatch, request):
    """The fewest runs, and the CPU's ceilings from small problems, which no other test then sees."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(timing, "_SECONDS", 0)
        monkeypatch.setattr(ceilings, "_known", {})
        monkeypatch.setattr(CpuTimer, "square_product", lambda *_: (128, 128, 128))
        monkeypatch.setattr(CpuTimer, "streamed_bytes", lambda _: 1)
