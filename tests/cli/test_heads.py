"""`tag`, `answer`, `fill-mask` and `embed --sparse` give the library's results."""

import json

import numpy as np
import pytest

import warpnet as wn
from tests.tasks.encode import heads
from tests.tasks.encode.heads import TEXTS
from tests.tasks.encode.test_heads import near
from warpnet.cli import main


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {task: wn.load(heads.make_folder(tmp_path_factory.mktemp(task), task), "cpu") for task in heads.CLASSES}


@pytest.fixture
def run(capsys):
    def rows(model, *arguments):
        assert main([*map(str, arguments), "-m", model.name, "--device", "cpu"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return rows


def roughly(span):
    return span | {"score": near(span["score"])}


def test_tag(run, models):
    found, expected = (
        run(models["tag"], "tag", *TEXTS, "--aggregation", "max"),
        models["tag"].tag(TEXTS, aggregation="max"),
    )
    assert [row["entities"] for row in found] == [list(map(roughly, entities)) for entities in expected]


def test_answer(run, models, tmp_path):
    model, table = models["answer"], tmp_path / "questions.csv"
    table.write_text("question,context\nthe cat,a b c\nsat,d e\n")
    typed = run(model, "answer", "the cat", "a b c")
    assert typed == [{"index": 0, "input": "a b c", **roughly(model.answer("the cat", "a b c"))}]
    for arguments, questions in (["a"], "a"), (["--question-column", "question"], ["the cat", "sat"]):
        rows = run(model, "answer", *arguments, "--input", table)
        for row, span in zip(rows, model.answer(questions, ["a b c", "d e"]), strict=True):
            assert {key: row[key] for key in span} == roughly(span)


def test_fill_mask(run, models):
    model, texts = models["fill_mask"], heads.masked("bert")
    one, several = model.fill_mask(texts, top_k=2)
    found = run(model, "fill-mask", *texts, "--top-k", 2)
    assert [row["masks"] for row in found] == [[near(one)], list(map(near, several))]


def test_sparse_vectors(run, models):
    rows, expected = run(models["fill_mask"], "embed", "--sparse", *TEXTS), models["fill_mask"].embed_sparse(TEXTS)
    assert [dict(zip(row["indices"], row["values"], strict=True)) for row in rows] == list(map(near, expected))


def test_classify_names_the_command_for_a_tagger(models, capsys):
    assert main(["classify", "a", "-m", models["tag"].name, "--device", "cpu"]) == 1
    assert "has a head that labels each token, so it cannot classify; use tag" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["answer"], "no question"),
        (["answer", "a", "--question-column", "q"], "--question-column reads a file"),
        (["embed", "a", "--sparse", "--normalize"], "--normalize applies to dense vectors"),
        (["embed", "a", "--sparse", "-o", "out.npy"], "must end in .jsonl"),
    ],
)
def test_usage_errors(arguments, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert named in capsys.readouterr().err


def test_token_vectors(run, models):
    rows = run(models["tag"], "embed", "--tokens", *TEXTS)
    for row, vectors in zip(rows, models["tag"].embed_tokens(TEXTS), strict=True):
        np.testing.assert_array_equal(np.float32(row["embedding"]), vectors)
