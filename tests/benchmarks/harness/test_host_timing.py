from benchmarks.harness.host_timing import host_times, sustained_times


def test_host_timing_takes_turns():
    order = []
    times = host_times({name: lambda name=name: order.append(name) for name in "AB"}, rounds=2, turn_s=0)
    assert order == list("ABAB")
    assert set(times) == {"A", "B"}


def test_sustained_timing_heats_the_card_and_then_mirrors_the_order():
    order = []
    times = sustained_times({name: lambda name=name: order.append(name) for name in "AB"}, turn_s=0)
    assert order == list("AB" + "ABBA")
    assert set(times) == {"A", "B"}
