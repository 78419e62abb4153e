from benchmarks.harness.trace import MARKER, Activity, call_times


def marker(start):
    return Activity(start, start + 500, f"at::cuda::{MARKER}(long)")


def kernel(start, end):
    return Activity(start, end, "kernel")


def test_a_call_is_the_sum_of_its_kernels_without_gaps():
    timeline = [marker(0), marker(1000), kernel(2000, 5000), kernel(9000, 10000), marker(11000)]
    timeline += [kernel(12000, 14000), marker(15000), marker(16000)]
    assert call_times(reversed(timeline)) == [4.0, 2.0]


def test_overlapping_kernels_count_once():
    assert call_times([marker(0), kernel(1000, 5000), kernel(2000, 3000), kernel(4000, 7000), marker(8000)]) == [6.0]


def test_calls_cut_off_by_the_ends_of_a_trace_are_left_out():
    assert call_times([kernel(0, 900), marker(1000), kernel(2000, 3000), marker(4000), kernel(5000, 9000)]) == [1.0]
