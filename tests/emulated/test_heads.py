"""The heads for tokens, through the CUDA backend's lowering and its padded batches."""

import pytest
from numpy.testing import assert_allclose

import warpnet as wn
from tests.tasks.encode import heads
from tests.tasks.encode.test_heads import TEXTS, dense, near, spans

TOLERANCE = {"float32": 2e-5, "float16": 0.03}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("base", ["bert", "gte-awkward", "modernbert"])
def test_the_vocabulary_head(either_backend, tmp_path, base, dtype):
    heads.make_folder(tmp_path, "fill_mask", base)
    exact, model, close = wn.load(tmp_path, "cpu"), wn.load(tmp_path, "cuda", dtype), TOLERANCE[dtype]
    assert_allclose(dense(model.embed_sparse(TEXTS)), dense(exact.embed_sparse(TEXTS)), rtol=0, atol=close)
    assert_allclose(model.embed_tokens(TEXTS)[1], exact.embed_tokens(TEXTS)[1], rtol=0, atol=close)
    assert model.fill_mask("a [MASK]", top_k=48) == near(exact.fill_mask("a [MASK]", top_k=48), close)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_entities_and_answers(either_backend, tmp_path, dtype):
    tagger, reader = (heads.make_folder(tmp_path / task, task) for task in ("tag", "answer"))
    expected = [[*span, near(score, TOLERANCE[dtype])] for *span, score in spans(wn.load(tagger, "cpu").tag(TEXTS[0]))]
    assert expected
    assert spans(wn.load(tagger, "cuda", dtype).tag(TEXTS)[0]) == expected
    found, exact = (wn.load(reader, *where).answer("a", TEXTS)[0] for where in (("cuda", dtype), ("cpu",)))
    assert found == exact | {"score": near(exact["score"], TOLERANCE[dtype])}
