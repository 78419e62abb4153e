"""Real checkpoints against the peers' stored float32 answers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warpnet as wn

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GENERATORS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def cases(name):
    path = Path(__file__).parents[1] / "data" / "references" / f"{name.replace('/', '--')}.json"
    return json.loads(path.read_text("utf-8"))["cases"]


def embeddings(name):
    return [case["text"] for case in cases(name)], np.array([case["embedding"] for case in cases(name)])


@pytest.mark.parametrize("name", [MINILM, "sentence-transformers/all-mpnet-base-v2"])
def test_embed(name):
    texts, expected = embeddings(name)
    vectors = wn.load(name, "cpu").embed(texts)
    assert_allclose(vectors, expected, rtol=0, atol=1e-5)
    assert np.linalg.norm(vectors - expected, axis=1).max() < 1e-4  # the vectors have length 1


@pytest.mark.gpu
def test_embed_in_float16_on_the_gpu():
    model, (texts, expected) = wn.load(MINILM, "cuda"), embeddings(MINILM)
    assert model.dtype == "float16"
    assert np.vecdot(model.embed(texts), expected).min() >= 0.9999
    assert np.vecdot([model.embed(text) for text in texts], expected).min() >= 0.9999
    assert np.vecdot(model.embed(texts * 300), np.tile(expected, (300, 1))).min() >= 0.9999


@pytest.mark.parametrize("name", [MINILM, "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_a_short_name_finds_its_owner_unless_it_is_a_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = name.partition("/")[2]
    assert wn.load(short, "cpu").name == name
    Path(short).mkdir()
    with pytest.raises(wn.WarpNetError, match=r"has no config\.json"):
        wn.load(short, "cpu")


def test_rerank():
    model = wn.load(name := "cross-encoder/ms-marco-MiniLM-L6-v2", "cpu")
    for case in cases(name):
        assert_allclose(model.rerank(case["query"], case["documents"]), case["scores"], rtol=1e-4)


def test_classify():
    model = wn.load(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cpu")
    for case, result in zip(cases(name), model.classify([case["text"] for case in cases(name)]), strict=True):
        assert list(result) == list(case["scores"])
        assert result == pytest.approx(case["scores"], rel=1e-3, abs=5e-7)  # the file has six decimals


@pytest.mark.parametrize("name", GENERATORS)
def test_generate(name, device):
    model, stored = wn.load(name, device, "float32"), cases(name)
    prompts = [case.get("messages") or case["prompt"] for case in stored]
    replies = model.generate_batch(prompts, max_new_tokens=24)
    assert [reply.prompt_ids for reply in replies] == [case["prompt_ids"] for case in stored]
    assert [reply.token_ids for reply in replies] == [case["greedy_ids"] for case in stored]
    assert [reply.text for reply in replies] == [case["greedy_text"] for case in stored]
    for prompt, reply in zip(prompts, replies, strict=True):
        stream = model.stream(prompt, max_new_tokens=24)
        assert "".join(stream) == reply.text
        assert stream.generation == reply


@pytest.mark.parametrize("name", GENERATORS)
def test_logits(name, device):
    model = wn.load(name, device, "float32")
    for case in cases(name):
        ids, logits = zip(*case["top10"], strict=True)
        assert_allclose(model.forward(case["prompt_ids"]).numpy()[-1, list(ids)], logits, rtol=0, atol=1e-3)


def test_a_pickled_hub_model_is_pinned_to_its_commit():
    model = wn.load(MINILM, "cpu")
    assert len(model.__reduce__()[0].keywords["revision"]) == 40
    assert_array_equal(pickle.loads(pickle.dumps(model)).embed("a"), model.embed("a"))
