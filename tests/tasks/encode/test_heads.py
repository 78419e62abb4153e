"""`tag`, `answer`, `fill_mask`, `embed_tokens` and `embed_sparse`, against the peers' stored answers."""

import json
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.tasks import folders
from tests.tasks.encode import heads
from tests.tasks.encode.heads import QUESTIONS, TEXTS
from tests.tasks.test_references import cases
from warpnet.tasks.encode.masks import likeliest

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

STORED = load_file(heads.ANSWERS)
WORDS = [word for start in "abcdefghij" for word in (start, "the", "cat", "sat", "1", "query", "2")]  # a token each


def stored(name):
    return json.loads(STORED[name].tobytes())


def near(value, tolerance=2e-5):
    return pytest.approx(value, abs=tolerance)


def spans(entities):
    return [[entity["label"], entity["start"], entity["end"], entity["score"]] for entity in entities]


def dense(vectors, width=48):
    return np.array([[vector.get(token, 0) for token in range(width)] for vector in vectors])


@pytest.fixture
def with_head(tmp_path_factory):
    def make_and_load(task, device="cpu", dtype="float32", **recipe):
        return wn.load(heads.make_folder(tmp_path_factory.mktemp("head"), task, **recipe), device, dtype)

    return make_and_load


@pytest.mark.parametrize("base", heads.FAMILIES)
def test_tag(with_head, device, base):
    model = with_head("tag", device, base=base)
    for aggregation, expected in stored(f"tag/{base}").items():
        found = model.tag(TEXTS, aggregation=aggregation)
        assert list(map(spans, found)) == [[[*span, near(score)] for *span, score in text] for text in expected]
        for text, entities in zip(TEXTS, found, strict=True):
            assert all(entity["text"] == text[entity["start"] : entity["end"]] for entity in entities)


@pytest.mark.parametrize("base", heads.READERS)
def test_answer(with_head, device, base):
    found = with_head("answer", device, base=base).answer(*zip(*QUESTIONS, strict=True))
    assert found == [
        {"answer": context[start:end], "score": near(score), "start": start, "end": end}
        for (_, context), (start, end, score) in zip(QUESTIONS, stored(f"answer/{base}"), strict=True)
    ]


@pytest.mark.parametrize("name", heads.FILLERS)
def test_fill_mask(with_head, device, name):
    recipe = heads.FILLERS[name]
    one, several = with_head("fill_mask", device, **recipe).fill_mask(heads.masked(recipe["base"]), top_k=4)
    for found, expected in zip([one, *several], stored(f"fill_mask/{name}"), strict=True):
        for (text, probability), (token, spelled, score) in zip(found.items(), expected, strict=True):
            assert (text.removesuffix(f" ({token})"), probability) == (spelled, near(score))


@pytest.mark.parametrize("name", heads.SPARSE)
def test_embed_sparse(with_head, device, name):
    with pytest.warns(wn.TruncationWarning) if name == "older, summed" else nullcontext():
        found = with_head("fill_mask", device, **heads.SPARSE[name]).embed_sparse(TEXTS)
    assert_allclose(dense(found), STORED[f"embed_sparse/{name}"], rtol=0, atol=2e-5)
    assert all(type(token) is int and weight > 0 for vector in found for token, weight in vector.items())


@pytest.mark.parametrize("name", heads.TOKEN_EMBEDDERS)
def test_embed_tokens(load, device, name):
    found = load(device, **heads.TOKEN_EMBEDDERS[name]).embed_tokens(TEXTS[:2])
    assert [rows.dtype for rows in found] == [np.float32] * 2
    assert_allclose(np.concatenate(found), STORED[f"embed_tokens/{name}"], rtol=0, atol=2e-5)


def test_16_bits(with_head, device):
    exact, rough = (with_head("fill_mask", *where) for where in (("cpu", "float32"), (device, "float16")))
    assert_allclose(dense(rough.embed_sparse(TEXTS)), dense(exact.embed_sparse(TEXTS)), rtol=0, atol=0.03)
    assert rough.fill_mask("a [MASK]", top_k=99) == near(exact.fill_mask("a [MASK]", top_k=99), 0.03)
    assert_allclose(rough.embed_tokens("a cat"), exact.embed_tokens("a cat"), rtol=0, atol=0.03)


def test_many_inputs_give_what_each_gives_alone(with_head):
    texts = [" ".join(WORDS[start : start + 1 + start % 30]) for start in range(60)] * 2
    tagger, filler = with_head("tag"), with_head("fill_mask")
    for text, entities, vector, rows in zip(
        texts, tagger.tag(iter(texts)), filler.embed_sparse(texts), filler.embed_tokens(np.array(texts)), strict=True
    ):
        assert spans(entities) == [[*span, near(score)] for *span, score in spans(tagger.tag(text))]
        assert_allclose(dense([vector]), dense([filler.embed_sparse(filler.tokenize(text))]), atol=2e-5)
        assert_allclose(rows, filler.forward(text).numpy(), atol=2e-5)
    masked = [f"{text} [MASK]" for text in texts]
    assert filler.fill_mask(masked, top_k=48) == [near(filler.fill_mask(text, top_k=48)) for text in masked]
    assert tagger.tag([]) == tagger.tag("") == filler.fill_mask([]) == filler.embed_sparse([]) == []
    assert filler.embed_tokens([]) == with_head("answer").answer("a", []) == []


def test_each_token_of_a_long_text_is_tagged_in_the_window_where_it_is_most_central(tmp_path):
    labels = {"id2label": {index: f"B-{index}" for index in range(5)}}  # so that each token is an entity
    folders.update_json(heads.make_folder(tmp_path, "tag") / "config.json", labels)
    model = wn.load(tmp_path, "cpu")
    found = model.tag(" ".join(WORDS))
    assert [entity["text"] for entity in found] == WORDS
    expected = []
    for start, kept in (0, slice(34)), (30, slice(4, 34)), (60, slice(4, None)):  # 38 tokens, with margins of 4
        expected += model.tag(" ".join(WORDS[start : start + 38]))[kept]
    assert [(it["label"], it["score"]) for it in found] == [(it["label"], near(it["score"])) for it in expected]


def test_a_long_context_gives_the_best_answer_of_its_windows(with_head):
    model, context = with_head("answer"), " ".join(WORDS)
    alone = [model.answer("a", " ".join(WORDS[start : start + 36])) for start in (0, 18, 36)]
    best, found = max(alone, key=lambda answer: answer["score"]), model.answer(["a", "a"], context)[1]
    assert (found["answer"], found["score"]) == (best["answer"], near(best["score"]))
    assert context[found["start"] : found["end"]] == found["answer"]


def test_a_mask_in_a_long_text_sees_the_tokens_around_it(with_head):
    model, words = with_head("fill_mask"), ["[MASK]", *WORDS[:40], "[MASK]", *WORDS, "[MASK]"]
    windows = [" ".join(part) for part in (words[:38], words[22:60], words[-38:])]
    assert model.fill_mask(" ".join(words)) == list(map(near, model.fill_mask(windows)))


@pytest.mark.parametrize("method", ["embed_tokens", "embed_sparse"])
def test_embedding_a_long_text_warns(with_head, method):
    with pytest.warns(wn.TruncationWarning, match="1 input was cut") as caught:
        getattr(with_head("fill_mask"), method)(["a", " ".join(WORDS)])
    assert caught[0].filename == __file__


def test_tokens_with_one_text_are_both_kept():
    assert list(likeliest(np.float32([0, 2, 1, 2]), 3, lambda token: "aabb"[token])) == ["a", "b", "b (2)"]


def test_a_head_is_read_only_when_it_is_used(tmp_path):
    file = heads.make_folder(tmp_path, "fill_mask") / "model.safetensors"
    vector = wn.load(tmp_path, "cpu").embed("a cat")
    save_file(load_file(file) | {"cls.predictions.bias": np.zeros(3, np.float32)}, file)
    model = pickle.loads(pickle.dumps(wn.load(tmp_path, "cpu")))
    assert_array_equal(model.embed("a cat"), vector)
    with pytest.raises(wn.CheckpointError, match=r"cls\.predictions\.bias"):
        model.fill_mask("[MASK]")


def test_a_result_that_is_not_finite_names_its_input(tmp_path):
    file = heads.make_folder(tmp_path, "tag") / "model.safetensors"
    tensors = load_file(file)
    tensors["bert.embeddings.word_embeddings.weight"][folders.BERT_VOCAB.index("z")] = np.nan
    save_file(tensors, file)
    with pytest.raises(wn.NumericError, match="input 2 "):
        wn.load(tmp_path, "cpu").tag([" ".join(WORDS), "", "a z"])


@pytest.mark.parametrize(
    ("task", "call", "named"),
    [
        ("tag", lambda model: model.classify("a"), "labels each token.*use tag"),
        ("answer", lambda model: model.rerank("a", ["b"]), "answers questions.*use answer"),
        ("tag", lambda model: model.answer("a", "b"), "ForQuestionAnswering"),
        ("tag", lambda model: model.embed_sparse("a"), "embed_sparse needs.*ForMaskedLM"),
        ("fill_mask", lambda model: model.tag("a"), "ForTokenClassification"),
        ("tag", lambda model: model.tag(["a", None]), "input 1 is None"),
        ("tag", lambda model: model.tag(["a", "\ud800"]), "input 1 holds the lone surrogate"),
        ("tag", lambda model: model.tag("a", aggregation="best"), "aggregation must be"),
        ("tag", lambda model: model.tag("a", max_length=2), "no room"),
        ("answer", lambda model: model.answer(["a", "b"], ["c"]), "2 questions and 1 contexts"),
        ("answer", lambda model: model.answer("a", ["b", " "]), "input 1 has an empty context"),
        ("answer", lambda model: model.answer("", "b"), "empty question"),
        ("answer", lambda model: model.answer("a " * 50, "b"), "question of 50 tokens"),
        ("fill_mask", lambda model: model.fill_mask(["[MASK]", "<mask>"]), r"input 1 has no mask; write \[MASK\]"),
        ("fill_mask", lambda model: model.fill_mask("[MASK]", top_k=0), "top_k"),
    ],
)
def test_refused_by_name(with_head, task, call, named):
    with pytest.raises(wn.WarpNetError, match=named):
        call(with_head(task))


def test_a_sparse_encoder_gives_no_dense_vectors(with_head):
    model = with_head("fill_mask", **heads.SPARSE["saved"])
    for method in (model.embed, model.embed_tokens):
        with pytest.raises(wn.UnsupportedError, match="use embed_sparse"):
            method("a")
    with pytest.raises(wn.UnsupportedError, match="one SpladePooling"):
        with_head("fill_mask", modules=[("SpladePooling", {}), folders.NORMALIZE])


@pytest.mark.hub
def test_real_entities():
    expected = cases(name := "dslim/bert-base-NER")
    for found, case in zip(wn.load(name, "cpu").tag([case["text"] for case in expected]), expected, strict=True):
        assert spans(found) == [[*span, near(score)] for *span, score in spans(case["entities"])]


@pytest.mark.hub
def test_real_answers():
    model = wn.load(name := "distilbert/distilbert-base-cased-distilled-squad", "cpu")
    for case in cases(name):
        expected = {key: case[key] for key in ("answer", "start", "end")} | {"score": near(case["score"])}
        assert model.answer(case["question"], case["context"]) == expected


@pytest.mark.hub
def test_real_masks():
    model = wn.load(name := "distilbert/distilbert-base-uncased", "cpu")
    for case in cases(name):
        assert list(model.fill_mask(case["text"]).items()) == [(text, near(score)) for text, score in case["top5"]]
