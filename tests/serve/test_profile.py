"""The dashboard's profile of a served model."""

import pytest

from tests.serve.running import answer_of


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("bert", ["forward pass"]), ("vit", ["forward pass"]), ("llama", ["prefill step", "decode step"])],
)
def test_each_kind_of_model(server, name, kinds):
    passes = server.ask("/dashboard/profile", {"model": name, "batch": 3, "length": 10}).body["passes"]
    assert [(part["kind"], part["sequences"]) for part in passes] == [(kind, 3) for kind in kinds]
    assert all(part["rows"] and part["roofline"].startswith("<svg") for part in passes)


@pytest.mark.parametrize("sizes", [{"batch": 65}, {"length": 199}, {"batch": 64, "length": 190}])
def test_sizes_are_bounded(server, sizes):
    assert server.ask("/dashboard/profile", {"model": "parrot", **sizes}).status == 400


def test_one_at_a_time(strict):
    strict.gate.touch()
    first = strict.send("/dashboard/profile", {"model": "bert"})
    strict.wait_for("queue_places", 1)
    assert strict.ask("/dashboard/profile", {"model": "parrot"}).status == 409
    strict.gate.unlink()
    assert answer_of(first).status == 200
