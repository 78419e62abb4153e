"""A program written against release 0.1.0 still gives the results that it gave there."""

import json

import pytest

from tests.compatibility import program
from tests.compatibility.results import DATA, differences


@pytest.mark.parametrize("part", program.PARTS)
def test_the_program_gives_the_released_results(part):
    if part in ("routes", "server_options"):
        pytest.importorskip("fastapi")
    recorded = json.loads((DATA / f"program/{part}.json").read_text())
    assert list(differences(program.run(part), recorded)) == []


@pytest.mark.parametrize(
    "changed", [{}, {"a": [1.001, "b"]}, {"a": [float("nan"), "b"]}, {"a": [1.0, "c"]}, {"a": [1.0]}, {"a": [1, "b"]}]
)
def test_the_comparison_allows_only_rounding_and_new_keys(changed):
    recorded = {"a": [1.0, "b"]}
    assert list(differences({"a": [1.00001, "b"], "new": 0}, recorded)) == []
    assert len(list(differences(changed, recorded))) == 1
