"""Embeddings, rerank and classify give what the library gives."""

import asyncio
import base64
import io

import hypothesis
import numpy as np
import openai
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import warpnet as wn
from tests.tasks import folders, scripted
from tests.tasks.test_cases import CASES
from warpnet.serve.api.documents import cut_documents
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.settings import Settings
from warpnet.tasks.model import parts_of

TEXTS = ["the cat sat", "a", "cats : 1 2 é"]
CLOSE = {"rtol": 0, "atol": 1e-5}  # float32 sums, in a batch of another shape


def vectors(response):
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data], np.float32)


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def test_models_are_listed_under_their_names(server, paths):
    assert [model.id for model in server.client.models.list()] == list(paths)
    assert server.client.models.retrieve("org/ranker").tasks == ["rerank", "classify", "embed"]
    with pytest.raises(openai.NotFoundError, match="choose from bert"):
        server.client.models.retrieve("other")
    assert server.ask("/health")[:2] == (200, {"status": "ok"})


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings(server, library, options):
    response = server.client.embeddings.create(model="bert", input=TEXTS, **options)
    assert_allclose(vectors(response), library["bert"].embed(TEXTS), **CLOSE)
    assert (response.model, response.usage.prompt_tokens, response.usage.total_tokens) == ("bert", 16, 16)


def test_base64_is_little_endian_float32_and_floats_lose_nothing(server):
    packed, plain = (
        server.ask("/v1/embeddings", {"model": "bert", "input": "a", "encoding_format": form}).body["data"][0]
        for form in ("base64", "float")
    )
    assert base64.b64decode(packed["embedding"]) == np.array(plain["embedding"], "<f4").tobytes()


@pytest.mark.parametrize(
    ("given", "count", "tokens"), [("a b", 1, 4), (["a b"], 1, 4), ([2, 7, 3], 1, 3), ([[2, 7, 3], [2, 3]], 2, 5)]
)
def test_each_form_of_input(server, library, given, count, tokens):
    response = server.client.embeddings.create(model="bert", input=given)
    assert_allclose(vectors(response), library["bert"].embed(given).reshape(count, -1), **CLOSE)
    assert response.usage.total_tokens == tokens


@pytest.mark.parametrize("ids", [[7, 8], [2, 7], [7, 3], [3, 7, 2], [7, 2, 3, 8], [2, 7, 3, 0], [2]], ids=str)
def test_ids_without_the_tokenizers_special_tokens_are_refused(server, ids):
    """LangChain's OpenAIEmbeddings sends lists of tiktoken's ids by default."""
    with pytest.raises(openai.BadRequestError, match=r"input 1 lacks .* check_embedding_ctx_length=False"):
        server.client.embeddings.create(model="bert", input=[[2, 7, 3], ids])
    for path, field in (("/classify", "input"), ("/embed", "inputs")):
        assert "must begin with [2] and end with [3]" in server.ask(path, {"model": "bert", field: ids}).message


def test_a_decoders_ids_need_its_special_tokens_only_to_embed(server, library):
    start, letter = scripted.ids("<s>", "s")
    assert (
        "must begin with [1], without" in server.ask("/v1/embeddings", {"model": "parrot", "input": [letter]}).message
    )
    for name, ids in (("parrot", [start, letter]), ("no tokenizer", [letter])):
        response = server.client.embeddings.create(model=name, input=ids)
        assert_allclose(vectors(response), library[name].embed([ids]), **CLOSE)
    assert server.client.completions.create(model="parrot", prompt=[letter]).choices[0].text == "t🌞u"


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_dimensions_cut_and_then_normalise(server, library, name):
    cut = library[name].embed(TEXTS[:2])[:, :8]
    response = server.client.embeddings.create(model=name, input=TEXTS[:2], dimensions=8)
    assert_allclose(vectors(response), cut / np.linalg.norm(cut, axis=1, keepdims=True), **CLOSE)


def test_prompt_name(server, library):
    found = []
    for name in (None, "passage", "document"):
        response = server.client.embeddings.create(model="prompted", input=TEXTS, extra_body={"prompt_name": name})
        found.append(vectors(response))
        assert_allclose(found[-1], library["prompted"].embed(TEXTS, prompt_name=name), **CLOSE)
    assert not np.allclose(found[0], found[1], atol=1e-3)
    answer = server.ask("/v1/embeddings", {"model": "prompted", "input": [0, 7, 2], "prompt_name": "passage"})
    assert (answer.status, "a prompt applies to texts" in answer.message) == (400, True)


def test_a_long_request_keeps_its_order_and_its_indices(server, library):
    texts = [" ".join(folders.WORDS[: 1 + index % 7] * (1 + index % 4)) for index in range(300)]
    response = server.client.embeddings.create(model="bert", input=texts)
    assert_allclose(vectors(response), library["bert"].embed(texts), **CLOSE)
    assert response.usage.total_tokens == sum(len(text.split()) + 2 for text in texts)
    assert (
        "input 290 has token id 9999"
        in server.ask("/v1/embeddings", {"model": "bert", "input": [[2, 3]] * 290 + [[2, 9999, 3]]}).message
    )


def test_a_cut_text_is_named_or_refused(server, library):
    limit = library["bert"].max_length
    texts = ["a", "a " * (limit - 2), "a " * (limit - 1), "cat " * 5000]
    response = server.client.embeddings.create(model="bert", input=texts)
    with pytest.warns(wn.TruncationWarning):
        assert_allclose(vectors(response), library["bert"].embed(texts), **CLOSE)
    assert (response.truncated, response.usage.total_tokens) == ([2, 3], 3 + 3 * limit)
    with pytest.raises(openai.BadRequestError, match=f"input 2 has over {limit} tokens"):
        server.client.embeddings.create(model="bert", input=texts, extra_body={"truncate": False})
    assert (
        "truncated" not in server.ask("/v1/embeddings", {"model": "bert", "input": texts[:2], "truncate": False}).body
    )


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_rerank(server, library, path):
    documents = ["the cat", "sat", "a b c", "cats sat"]
    scores = library["org/ranker"].rerank("cat", documents)
    order = np.argsort(-scores).tolist()
    results = server.ask(path, {"query": "cat", "documents": documents}).body["results"]
    assert [list(result) for result in results] == [["index", "relevance_score"]] * 4
    assert [result["index"] for result in results] == order
    assert_allclose([result["relevance_score"] for result in results], scores[order], **CLOSE)
    body = {"model": "org/ranker", "query": "cat", "documents": [{"text": text} for text in documents]}
    results = server.ask(path, body | {"top_n": 2, "return_documents": True}).body["results"]
    assert [result["document"]["text"] for result in results] == [documents[index] for index in order[:2]]


def test_max_tokens_per_doc(server, library):
    documents = ["the cat sat", "a", "cats sat " * 5000]
    model = library["org/ranker"]
    starts = [model.decode(ids[:3]) for ids in model.tokenize(documents, special_tokens=False)]
    body = {"query": "cat", "documents": documents, "return_documents": True, "truncate": False}
    results = server.ask("/v2/rerank", body | {"max_tokens_per_doc": 3}).body["results"]
    results.sort(key=lambda result: result["index"])
    assert_allclose([result["relevance_score"] for result in results], model.rerank("cat", starts), **CLOSE)
    assert [result["document"]["text"] for result in results] == documents
    assert server.ask("/v2/rerank", body | {"max_tokens_per_doc": 4096, "truncate": True}).body["truncated"] == [2]


@pytest.mark.parametrize("name", ["bert", "org/ranker", "parrot"])
@hypothesis.given(
    st.lists(st.sampled_from(["the", "cats", " ", "sat", "é", "🌞", ":"]), min_size=1).map("".join), st.integers(1, 9)
)
def test_a_cut_document_has_the_first_tokens(library, name, document, limit):
    tokenizer = parts_of(library[name]).encoder.tokenizer
    (cut,) = cut_documents(tokenizer, [document], limit)
    ids, expected = (tokenizer.ids(text, special_tokens=False)[: limit + 1] for text in (cut, document))
    assert ids == expected[:limit][: len(ids)]
    if len(ids) < len(expected[:limit]):  # only if the limit falls among the tokens of one character
        assert len(tokenizer.ids(document[: len(cut) + 1], special_tokens=False)) > limit


def test_a_text_that_only_a_chat_template_makes_too_long_is_named():
    model = wn.load(CASES / "reranker-chat-template" / "model", "cpu")
    instance = Instance(model, Settings())
    request = instance.request("rerank")
    room = model.max_length - asyncio.run(instance.run(request, [("ping", "x")])).lengths[0] + 1
    result = asyncio.run(instance.run(request, [("ping", "x" * size) for size in (room - 1, room, room + 1, 9 * room)]))
    assert (result.lengths[0], result.cut) == (model.max_length - 1, [False, False, True, True])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("the cat", ["the cat"]),
        (["a", "b"], ["a", "b"]),
        ([["a", "b"], "c", {"text": "d", "text_pair": "e"}], [("a", "b"), "c", ("d", "e")]),
        ({"text": "d", "text_pair": "e"}, [("d", "e")]),
        ([2, 7, 3], [[2, 7, 3]]),
    ],
)
def test_classify(server, library, given, meant):
    data = server.ask("/classify", {"model": "bert", "input": given, "top_k": 2}).body["data"]
    for item, expected in zip(data, library["bert"].classify(meant, top_k=2), strict=True):
        assert [item["label"], *item["scores"]] == [next(iter(expected)), *expected]
        assert item["scores"] == pytest.approx(expected, abs=1e-5)


def test_images_come_as_base64(server, library):
    images = folders.pictures()[:2]
    given = [encoded(images[0]), f"data:image/png;base64,{encoded(images[1])}"]
    data = server.ask("/classify", {"model": "vit", "input": given}).body["data"]
    assert [item["scores"] for item in data] == [
        pytest.approx(row, abs=1e-5) for row in library["vit"].classify(images)
    ]
    response = server.client.embeddings.create(model="vit", input=given)
    assert_allclose(vectors(response), library["vit"].embed(images), **CLOSE)


def test_no_request_opens_a_path_or_a_link(server, paths, tmp_path):
    from PIL import Image

    image = folders.pictures()[0]
    image.save(path := tmp_path / "cat.png")
    for given in (str(path), path.as_uri(), f"{server.url}/health", encoded(image, "EPS"), [1, 2], [["a", "b"]]):
        answer = server.ask("/classify", {"model": "vit", "input": given})
        assert (answer.status, "paths and links are not followed" in answer.message) == (400, True)
    assert server.ask("/classify", {"model": "vit", "input": encoded(image)[:400]}).status == 400
    assert (
        "scale it down"
        in server.ask("/classify", {"model": "vit", "input": encoded(Image.new("1", (6000, 6000)))}).message
    )
    assert server.ask("/v1/embeddings", {"model": str(paths["bert"]), "input": "a"}).status == 404
    assert server.ask("/../pyproject.toml").status == 404


def test_a_nan_is_an_error(server):
    for path in ("/v1/embeddings", "/classify"):
        answer = server.ask(path, {"model": "damaged bert", "input": ["a", "z"]})
        assert (answer.status, answer.body["error"]["code"]) == (500, "not_finite")
        assert "input 1 has no finite result" in answer.message
        assert answer.headers["x-should-retry"] == "false"
