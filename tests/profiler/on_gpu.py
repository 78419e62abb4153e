"""Checks of a GPU's profile that do not depend on its speed, so that the emulator can run them too."""

import numpy as np

import warpnet as wn
from tests.models.tiny import FOLDER

SAMPLED = {"max_new_tokens": 4, "temperature": 1, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}
INPUTS = {
    "bert": [[2, 3, 4], [5] * 9, [6, 7]],
    "modernbert": [[2, 3, 4], [5] * 9, [6, 7]],
    "vit": np.random.default_rng(0).integers(256, size=(17, 32, 32, 3), dtype=np.uint8),
}


def products(part):
    return [(op.shape, op.flops) for op in part.ops if "linear" in op.name or "attention" in op.name]


def encoder(name):
    """The GPU pads each of these batches, and must count what the CPU does."""
    model, reference = (wn.load(FOLDER / name, device) for device in ("cuda", "cpu"))
    before = model.logits(INPUTS[name])
    with wn.profile() as report:
        found = model.logits(INPUTS[name])
        reference.logits(INPUTS[name])
    assert np.array_equal(found, before) and np.array_equal(model.logits(INPUTS[name]), before)
    gpu, cpu = report.passes
    assert (gpu.ceilings.device, gpu.dtype, gpu.title) == ("cuda:0", model.dtype, cpu.title)
    assert products(gpu) == products(cpu)
    assert all(op.kernels and 1e-7 < op.seconds < 1e-2 for op in gpu.ops)
    return gpu


def decoder():
    plain, model, reference = (wn.load(FOLDER / "decoders/llama", device) for device in ("cuda", "cuda", "cpu"))
    prompts = [list(range(2, 42)) * 2, [7, 8], [9]]
    expected = [reply.token_ids for reply in plain.generate_batch(prompts, **SAMPLED)]
    with wn.profile() as report:
        found = [reply.token_ids for reply in model.generate_batch(prompts, **SAMPLED)]
        reference.generate_batch(prompts, **SAMPLED)
        cache = model._generator._engine._cache.tensors
        (pool,) = cache.pools

        def state():
            return [tensor.numpy().tobytes() for tensor in (pool.rows(0, 4), cache.tokens, cache.rejected)]

        before = state()
    assert found == expected and state() == before
    assert [part.kind for part in report.passes] == ["prefill step", "decode step"] * 2
    for gpu, cpu in zip(report.passes[:2], report.passes[2:], strict=True):
        assert (gpu.dtype, gpu.title, products(gpu)) == ("bfloat16", cpu.title, products(cpu))
        assert all(op.kernels and 1e-7 < op.seconds < 1e-2 for op in gpu.ops)
    return report.passes[1]


def eager_ops_and_a_graph():
    x, fast = wn.tensor(np.ones((64, 64)), "float16", "cuda"), wn.graph(lambda x: wn.ops.softmax(x + x))
    with wn.profile() as report:
        result = fast(wn.ops.linear(x, x))
        with wn.use_kernels("wmma"):
            wn.ops.linear(x, x)
    assert (result.numpy() == 1 / 64).all()
    eager, graph = report.passes
    assert eager.ops[-1].kernels == ("gemm_wmma_64x64.float16",) and eager.graph_seconds is None
    assert [(op.name, op.bytes) for op in graph.ops] == [("add", 2 * 8192), ("softmax", 2 * 8192)]
    return eager
