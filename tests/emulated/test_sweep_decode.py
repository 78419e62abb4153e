"""The sweep of a decoder's schedules builds only graphs that can run."""

import json

import pytest

from tuning import sweep_decode
from tuning.synthetic_network import SHAPES, Shape
from warpnet.core.operands import Heads


@pytest.mark.parametrize("llama", [False, True])
def test_a_sweep_times_every_kind_of_step(backend, monkeypatch, tmp_path, capsys, llama):
    monkeypatch.setitem(SHAPES, "tiny", Shape(1, 64, 96, Heads(2, 1, 32), 300, llama))
    sizes = {"SECONDS": 0, "SHORT": 9, "LONG": 1100, "PROMPT": 40, "BATCH": 17, "RUNNER_STEPS": 2, "UPLOAD_BYTES": 99}
    for name, value in sizes.items():
        monkeypatch.setattr(sweep_decode, name, value)
    sweep_decode.main(["tiny", "--output", str(tmp_path / "times.json")])
    labels = {label for label, *_ in json.loads((tmp_path / "times.json").read_text())}
    assert {"tiny 1 x 9", "tiny 1 x 1100", "tiny 17 x 9", "tiny 1 x 40 prefill", "tiny 16 x 9"} <= labels
    assert "token -1" not in capsys.readouterr().out
