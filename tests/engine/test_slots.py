"""Where a model with recurrent layers can take up an earlier sequence. The toy device checks what each slot holds."""

from tests.engine import toy
from tests.engine.rig import Rig


def _reused(rig, prompt, new=3):
    request = rig.add(prompt, new)
    rig.finish()
    return request.reused


def test_a_chats_next_turn_starts_near_the_end_of_the_last_prompt():
    rig, first = Rig(recurrent=True), [1] * 300
    assert _reused(rig, first) == 0
    assert _reused(rig, first[:-4] + [2] * 200) == 256
    assert _reused(rig, first[:-4] + [2] * 200 + [3] * 9) == 448
    assert [step for step in rig.steps if step != [0]] == [[300], [240], [57]]  # no snapshot costs a step


def test_a_shared_beginning_is_reused_from_its_third_prompt_on():
    rig = Rig(recurrent=True)
    assert [_reused(rig, [1] * 200 + [own] * 150) for own in (2, 3, 4, 5)] == [0, 0, 192, 192]


def test_a_snapshot_serves_only_later_steps():
    rig = Rig(recurrent=True, step_tokens=400)
    requests = rig.add_batch([[1] * 200] * 4, 2)
    rig.finish()
    assert [request.reused for request in requests] == [0, 0, 192, 192]


def test_a_snapshot_that_was_never_written_is_forgotten():
    rig = Rig(recurrent=True)
    rig.fail_next("start")
    assert [_reused(rig, [1] * 200) for _ in range(3)] == [0, 0, 192]


def test_slots_count_against_the_budget():
    rig = Rig(recurrent=True, most_bytes=4 * toy.PAGE_BYTES)
    requests = rig.add_batch([[own] * 80 for own in range(5)], 9)
    rig.finish()
    assert [request.reason for request in requests] == ["length"] * 5
    assert rig.gpu.committed <= 4 * toy.PAGE_BYTES and max(map(len, rig.steps)) == 1


def test_slots_leave_half_of_the_memory_to_pages():
    rig = Rig(pages=32, recurrent=4, cache_growth_bytes=0, step_tokens=64)
    rig.add_batch([[1, 2]] * 30, 3)
    rig.finish()
    assert 12 * toy.PAGE_BYTES < rig.gpu.reservations[-1].committed <= 15 * toy.PAGE_BYTES
