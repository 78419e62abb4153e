"""The order in which an encoder's requests run. Each input here is its caller's name."""

import asyncio
import threading

import numpy as np
import pytest

import warpnet as wn
from warpnet.serve.runtime.batcher import Batcher, Rows
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.settings import Settings
from warpnet.tasks.faults import blame

BUDGET, LONG = 1000, 250


def batches_of(*callers):
    """The batches that run if each caller, a function of the batcher, starts during the first batch."""
    batches = []
    all_queued = threading.Event()

    def compute(key, inputs):
        all_queued.wait()
        batches.append(inputs)
        return Rows(np.zeros((len(inputs), 1)), [1] * len(inputs), [False] * len(inputs))

    async def main():
        batcher = Batcher(compute, BUDGET)
        tasks = [asyncio.ensure_future(caller(batcher)) for caller in callers]
        await asyncio.sleep(0)
        all_queued.set()
        await asyncio.gather(*tasks)
        batcher.close()

    asyncio.run(main())
    return batches


def caller(name, count, tokens, key="texts"):
    return lambda batcher: batcher.run(key, [name] * count, [tokens] * count)


@pytest.mark.parametrize("key", ["texts", "token ids"])
@pytest.mark.parametrize("large", [1, 5])
def test_a_small_request_waits_only_for_the_running_batch(large, key):
    batches = batches_of(*[caller("large", 2048, LONG)] * large, caller("small", 2, 10, key))
    assert batches[:2] == [["large"] * 4, ["small"] * 2]
    assert (max(map(len, batches)), len(batches)) == (4, 512 * large + 1)


def test_large_requests_take_turns():
    assert [batch[0] for batch in batches_of(caller("a", 12, LONG), caller("b", 12, LONG))] == list("ababab")


def test_small_requests_do_not_starve_a_large_one():
    small = [caller("small", 1, 10, key) for key in range(20)]  # no two can share a batch
    names = [batch[0] for batch in batches_of(caller("first", 1, 10), caller("large", 4, LONG), *small)]
    assert names.index("large") == 5


def test_an_input_larger_than_a_batch_goes_alone():
    assert batches_of(caller("a", 2, 3 * BUDGET)) == [["a"], ["a"]]


def test_an_error_in_a_later_slice_keeps_its_code_and_gets_its_own_index():
    def compute(key, inputs):
        if "bad" in inputs:
            error = blame(wn.InputError, inputs.index("bad"), "is too long")
            error.code = "context_length_exceeded"
            raise error
        return Rows(np.zeros((len(inputs), 1)), [1] * len(inputs), [False] * len(inputs))

    with pytest.raises(wn.InputError, match="input 9 is too long") as caught:
        asyncio.run(Batcher(compute, BUDGET).run("texts", ["good"] * 9 + ["bad"], [LONG] * 10))
    assert (caught.value.index, caught.value.code) == (9, "context_length_exceeded")


@pytest.mark.parametrize("long", ["the cat sat " * 50, "é " * 50, ("cat " * 50, "sat " * 50)], ids=range(3))
def test_a_models_batches_are_bounded_by_tokens(library, long):
    instance = Instance(library["bert"], Settings())
    instance.batcher.max_tokens = 4 * library["bert"].max_length
    result = asyncio.run(instance.run(instance.request("logits"), [long] * 40))
    assert (instance.batcher.batches, result.lengths) == (10, [library["bert"].max_length] * 40)
