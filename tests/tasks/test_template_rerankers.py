"""Rerankers that answer yes or no, against sentence-transformers' stored scores."""

import json

import pytest

import warpnet as wn
from tests.serve.running import Server
from tests.tasks import folders
from tests.tasks.template_rerankers import DOCUMENTS, QUERY, RECIPES, SCORES, make_folder

pytestmark = pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")

WANTED = json.loads(SCORES.read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_scores_match_sentence_transformers(name, device, tmp_path):
    model = wn.load(make_folder(tmp_path, name), device, "float32")
    assert model.rerank(QUERY, DOCUMENTS) == pytest.approx(WANTED[name], abs=2e-5)
    assert model.logits((QUERY, DOCUMENTS[0])) == pytest.approx(model.rerank(QUERY, DOCUMENTS[:1], raw=True))


def test_it_is_served(tmp_path):
    with Server(tmp_path, {"judge": make_folder(tmp_path / "model", "template alone")}, "--dtype=float32") as server:
        results = server.ask("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS[:2]}).body["results"]
    found = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    assert found == pytest.approx(WANTED["template alone"][:2], abs=2e-5)


def test_a_chat_model_is_no_reranker(tmp_path):
    model = wn.load(make_folder(tmp_path, "template alone", folders.TEMPLATE), "cpu")
    with pytest.raises(wn.UnsupportedError, match="cannot rerank"):
        model.rerank(QUERY, DOCUMENTS)
