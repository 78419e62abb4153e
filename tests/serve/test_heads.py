"""The routes of the heads for tokens give the library's results, and fit the OpenAPI document."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import warpnet as wn
from tests.serve.running import Server
from tests.tasks.encode import heads
from tests.tasks.encode.heads import TEXTS
from tests.tasks.encode.test_heads import near

LONG = "the cat sat " * 40
EXAMPLES = {
    "/tag": {"input": TEXTS, "aggregation": "first"},
    "/answer": {"question": "a", "context": TEXTS},
    "/fill_mask": {"model": "fill_mask", "input": "a [MASK]", "top_k": 2},
    "/embed_all": {"model": "fill_mask", "inputs": TEXTS},
    "/embed_sparse": {"inputs": "a cat"},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sparse = heads.make_folder(tmp_path_factory.mktemp("sparse"), "fill_mask", **heads.SPARSE["saved"])
    return {task: heads.make_folder(tmp_path_factory.mktemp(task), task) for task in heads.CLASSES} | {"sparse": sparse}


@pytest.fixture(scope="module")
def models(folders):
    return {name: wn.load(folder, "cpu") for name, folder in folders.items()}


@pytest.fixture(scope="module")
def served(tmp_path_factory, folders):
    with Server(tmp_path_factory.mktemp("heads"), folders) as server:
        yield server


def roughly(span):
    return span | {"score": near(span["score"])}


def test_each_model_lists_what_it_was_made_for_first(served):
    assert {model["id"]: model["tasks"] for model in served.ask("/v1/models").body["data"]} == {
        "tag": ["tag", "embed"],
        "answer": ["answer", "embed"],
        "fill_mask": ["embed", "embed_sparse", "fill_mask"],
        "sparse": ["embed_sparse", "fill_mask"],
    }


def test_tag_for_callers_at_once(served, models):
    texts = [*TEXTS, LONG] * 3
    with ThreadPoolExecutor(6) as pool:
        bodies = list(pool.map(lambda text: served.ask("/tag", {"input": text}).body, texts))
    for text, body in zip(texts, bodies, strict=True):
        assert body["data"] == [{"index": 0, "entities": list(map(roughly, models["tag"].tag(text)))}]
    assert bodies[0]["usage"]["total_tokens"] == len(models["tag"].tokenize(texts[0]))


def test_answer(served, models):
    found = served.ask("/answer", {"question": "a", "context": [LONG, *TEXTS], "max_answer_tokens": 2}).body["data"]
    expected = models["answer"].answer("a", [LONG, *TEXTS], max_answer_tokens=2)
    assert found == [{"index": index, **roughly(span)} for index, span in enumerate(expected)]


def test_fill_mask(served, models):
    texts = heads.masked("bert")
    one, several = models["fill_mask"].fill_mask(texts, top_k=3)
    found = served.ask("/fill_mask", {"model": "fill_mask", "input": texts, "top_k": 3}).body["data"]
    assert [item["masks"] for item in found] == [[near(one)], list(map(near, several))]


def test_embed_all(served, models):
    found = served.ask("/models/fill_mask/embed_all", {"inputs": TEXTS}).body
    for rows, expected in zip(found, models["fill_mask"].embed_tokens(TEXTS), strict=True):
        assert_allclose(rows, expected, atol=2e-5)
    assert len(served.ask("/embed_all", {"inputs": LONG, "truncate": True}).body[0]) == 40


def test_embed_sparse(served, models):
    found = served.ask("/embed_sparse", {"inputs": TEXTS, "prompt_name": "passage"}).body
    expected = models["sparse"].embed_sparse(TEXTS, prompt_name="passage")
    assert [{item["index"]: item["value"] for item in row} for row in found] == list(map(near, expected))


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tag", {"input": [[1, 2]]}, "input 0 is [1,2], not a string"),
        ("/tag", {"input": ["a", "a" * 100_001]}, "input 1 has 100,001 characters"),
        ("/tag", {"model": "answer", "input": "a"}, "answer cannot tag"),
        ("/answer", {"question": ["a", "b"], "context": TEXTS}, "2 questions and 3 contexts"),
        ("/answer", {"question": LONG, "context": "a"}, "question of 120 tokens"),
        ("/fill_mask", {"model": "fill_mask", "input": ["[MASK]", "a"]}, "input 1 has no mask"),
        ("/embed_all", {"inputs": ["a", LONG]}, "input 1 has over 40 tokens"),
        ("/embed_sparse", {"inputs": LONG}, "input 0 has over 40 tokens"),
        ("/embed", {"model": "sparse", "inputs": "a"}, "it can embed_sparse"),
    ],
)
def test_refused_by_name(served, path, body, named):
    answer = served.ask(path, body)
    assert answer.status == 400
    assert named in answer.message


@pytest.mark.parametrize("path", EXAMPLES)
def test_requests_and_responses_fit_the_document(served, path):
    from tests.serve.test_openapi import validate

    document = served.ask("/openapi.json").body
    for schema in document["components"]["schemas"].values():
        schema.setdefault("additionalProperties", False)
    operation = document["paths"][path]["post"]
    validate(EXAMPLES[path], operation["requestBody"], document)
    validate(served.ask(path, EXAMPLES[path]).body, operation["responses"]["200"], document)
