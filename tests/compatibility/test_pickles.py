"""Pickles made by release 0.1.0 open whole."""

import json
import pickle

import pytest

import warpnet as wn
from tests.compatibility.pickles import Unpickler, describe
from tests.compatibility.results import DATA, differences, plain

RECORDED = json.loads((DATA / "pickles/contents.json").read_text())
NAMES = [pytest.param(name, marks=[pytest.mark.hub] if name == "hub_model" else []) for name in RECORDED]


@pytest.mark.parametrize("name", NAMES)
def test_a_released_pickle_opens_whole_and_pickles_again(name):
    with (DATA / f"pickles/{name}.pickle").open("rb") as file:
        value = Unpickler(file).load()
    for opened in (value, pickle.loads(pickle.dumps(value))):
        assert list(differences(plain(describe(opened)), RECORDED[name])) == []


def test_the_package_pickles_by_name_as_cloudpickle_needs():
    assert pickle.loads(pickle.dumps(wn)) is wn
