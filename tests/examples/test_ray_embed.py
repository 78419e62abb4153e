"""The Ray example, on a real cluster of this one machine, gives each row the vector that the model gives it."""

import importlib.util

import numpy as np
import pytest

import warpnet as wn
from tests.examples.running import run

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra 'ray'")]


def test_parquet_in_parquet_out(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [None, *(f"Order {number} arrived {'very ' * (number % 5)}late" for number in range(599))]
    expected = wn.load("sentence-transformers/all-MiniLM-L6-v2", device="cpu").embed([text or "" for text in texts])
    table = pa.table({"id": range(len(texts)), "body": texts})
    (tmp_path / "in").mkdir()
    pq.write_table(table[:550], tmp_path / "in/a.parquet")
    pq.write_table(table[550:], tmp_path / "in/b.parquet")

    arguments = tmp_path / "in", tmp_path / "out", "--column", "body"
    assert "CPU actor" in run("ray_embed.py", *arguments, hide_gpu=True, HF_HUB_OFFLINE="1")

    result = pq.read_table(tmp_path / "out").sort_by("id")
    assert result["body"].to_pylist() == texts
    np.testing.assert_allclose(result["embedding"].to_pylist(), expected, atol=1e-5)
