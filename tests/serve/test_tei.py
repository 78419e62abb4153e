"""The routes of text-embeddings-inference, through huggingface_hub's client where it has a method for them."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from numpy.testing import assert_allclose

from tests.serve.running import HELLO, Server
from tests.serve.test_encoders import CLOSE, TEXTS

LONG = "cat " * 500


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def client(server, path=""):
    return InferenceClient(server.url + path, provider="hf-inference", token=server.key or "none")


def labelled(elements):
    return {element["label"]: element["score"] for element in elements}


def assert_same_labels(elements, expected):
    assert list(labelled(elements)) == list(expected)
    assert labelled(elements) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["bert", "prompted"])  # one has a Normalize module
@pytest.mark.parametrize(
    "options", [{}, {"normalize": False}, {"dimensions": 8}, {"prompt_name": "document", "normalize": False}], ids=str
)
def test_feature_extraction(server, library, name, options):
    found = client(server, f"/models/{name}").feature_extraction(TEXTS, **options)
    assert_allclose(found, library[name].embed(TEXTS, **{"normalize": True, **options}), **CLOSE)


def test_a_client_that_names_no_model_gets_the_one_made_for_the_task(tmp_path, paths, library):
    models = {name: paths[name] for name in ("parrot", "prompted", "org/ranker", "bert")}
    expected = library["prompted"].embed(["a"], normalize=True)
    with Server(tmp_path, models, key="secret") as server:
        for path in ("", "/embed", "/models/prompted/", "/models/prompted/embed"):
            found = client(server, path).feature_extraction("a", truncation_direction="right")
            assert_allclose(found, expected, **CLOSE)
        for path in ("", "/predict"):
            assert_same_labels(client(server, path).text_classification("a"), library["bert"].classify("a"))
        assert server.ask("/", {"query": "a", "texts": ["b"]}).body[0]["index"] == 0
        assert client(server).get_endpoint_info()["model_id"] == "prompted"
        assert client(server).health_check()
        assert server.metric("requests_total", route="/predict", model="bert") == 2


@pytest.mark.parametrize("path", ["", "/v1"])
def test_chat_completion(server, path):
    chat = client(server, path).chat_completion
    assert chat(HELLO, model="parrot").choices[0].message.content == "a b"
    *chunks, totals = chat(HELLO, model="parrot", stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a b"
    assert totals.usage.completion_tokens == 3


def test_a_long_text_is_refused_unless_truncate_is_given(server, library):
    bert = client(server, "/models/bert")
    with pytest.raises(HfHubHTTPError, match="truncate is false"):
        bert.feature_extraction(LONG)
    with pytest.warns(match="cut"):
        assert_allclose(bert.feature_extraction(LONG, truncate=True), library["bert"].embed([LONG]), **CLOSE)
    with pytest.raises(HfHubHTTPError, match="truncation_direction must be right"):
        bert.feature_extraction(LONG, truncate=True, truncation_direction="left")


def test_text_classification(server, library):
    bert, model = client(server, "/models/bert"), library["bert"]
    assert_same_labels(bert.text_classification("the cat", top_k=2), model.classify("the cat", top_k=2))
    logits = dict(zip(model.labels, model.logits("the cat").tolist(), strict=True))
    assert labelled(bert.text_classification("the cat", function_to_apply="none")) == pytest.approx(logits, abs=1e-5)
    sigmoids = {label: 1 / (1 + np.exp(-logit)) for label, logit in logits.items()}
    assert labelled(bert.text_classification("the cat", function_to_apply="sigmoid")) == pytest.approx(sigmoids, 1e-5)


def test_predict_takes_a_text_a_pair_or_a_batch(server, library):
    def predict(inputs, **fields):
        return server.ask("/predict", {"model": "bert", "inputs": inputs, **fields}).body

    model = library["bert"]
    for given, meant in (("cat", "cat"), (["cat"], "cat"), (["a", "b"], ("a", "b"))):
        assert_same_labels(predict(given), model.classify(meant))
    for found, expected in zip(predict([["a"], ["b", "c"]]), model.classify(["a", ("b", "c")]), strict=True):
        assert_same_labels(found, expected)
    assert_allclose(
        [item["score"] for item in predict("a", raw_scores=True)], np.sort(model.logits("a"))[::-1], **CLOSE
    )


def test_rerank(server, library):
    logits = library["org/ranker"].rerank("cat", TEXTS, raw=True)
    order = np.argsort(-logits).tolist()
    ranks = server.ask("/models/org/ranker/rerank", {"query": "cat", "texts": TEXTS}).body
    assert ranks == [{"index": i, "score": pytest.approx(1 / (1 + np.exp(-logits[i])), abs=1e-5)} for i in order]
    ranks = server.ask("/rerank", {"query": "cat", "texts": TEXTS, "raw_scores": True, "return_text": True}).body
    assert ranks == [{"index": i, "score": pytest.approx(logits[i], abs=1e-5), "text": TEXTS[i]} for i in order]


def test_info(server, library):
    assert client(server, "/models/org/ranker").health_check()
    assert not client(server, "/models/other").health_check()
    for name, kind in (("prompted", "embedding"), ("org/ranker", "reranker"), ("bert", "classifier")):
        info = client(server, f"/models/{name}").get_endpoint_info()
        assert (info["model_id"], list(info["model_type"])) == (name, [kind])
        assert (info["max_input_length"], info["max_client_batch_size"]) == (library[name].max_length, 2048)
    assert tuple(info["model_type"]["classifier"]["id2label"].values()) == library["bert"].labels


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", {"inputs": "a"}, 400, "or use the base URL /models/NAME"),
        ("/models/other/embed", {"inputs": "a"}, 404, 'no model "other"'),
        ("/models/bert/embed", {"inputs": "a", "model": "vit"}, 400, "the URL names"),
        ("/models/bert/embed", {"inputs": ["a", ""]}, 400, "input 1 is an empty string"),
        ("/models/bert/embed", {"inputs": "a", "encoding_format": "base64"}, 400, "not supported"),
        ("/models/bert/predict", {"inputs": ["a", "b", "c"]}, 400, "a batch such as"),
        ("/models/bert/predict", {"inputs": [["a"]] * 2049}, 400, "takes 2,048"),
        ("/models/bert/predict", {"inputs": "a", "parameters": {"top_k": 0}}, 400, "parameters.top_k must be"),
        ("/rerank", {"query": "a", "texts": ["b", 1]}, 400, "text 1 is 1"),
        ("/rerank", {"query": "a", "texts": ["b", LONG]}, 400, "input 1 has over"),
    ],
)
def test_bad_requests(server, path, body, status, words):
    answer = server.ask(path, body)
    assert (answer.status, words in answer.message) == (status, True), answer.message
