"""Merged weights reach the device, though they cannot go straight from the file as others do."""

import pytest

import warpnet as wn
from tests.models.test_families import assert_close
from tests.tasks.test_adapters import ADAPTERS, base_of, outputs


@pytest.mark.parametrize(("name", "dtype"), [("dora", "bfloat16"), ("tied-head", "float16"), ("bert", "float16")])
def test_matches_peft(either_backend, name, dtype):
    assert_close(*outputs(wn.load(base_of(name), "cuda", dtype, adapter=ADAPTERS / name), name), dtype)
