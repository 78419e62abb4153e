import time

from benchmarks.harness import memory


def test_the_peak_is_the_largest_fall_up_to_a_moment(monkeypatch):
    readings = iter([9e9, 8e9, 6e9, 9e9])
    monkeypatch.setattr(memory, "free_bytes", lambda device: next(readings))
    with memory.watch("cuda", poll_s=600) as use:
        use.read()
        moment = time.monotonic()
        use.read()
    assert (use.peak_mb(until=moment), use.peak_mb()) == (1000, 3000)
