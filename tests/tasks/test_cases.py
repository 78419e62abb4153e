"""Small checkpoints whose answer depends on one easily missed file or key. Each expected.json says where it is from."""

import json
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn

CASES = Path(__file__).parents[1] / "data" / "cases"
WARNED_OF = {
    "auto-map-ignored": "'auto_map' names the checkpoint's own code.*modeling_own",
    "causal-embed-template": "has a chat template but no modules.json, so texts are embedded as they are",
}
PROBES = [
    pytest.param(case, probe, id=f"{case.name}-{index}")
    for case in sorted(CASES.iterdir())
    for index, probe in enumerate(json.loads((case / "expected.json").read_text("utf-8"))["probes"])
]


@pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")
@pytest.mark.parametrize(("case", "probe"), PROBES)
def test_case(case, probe):
    def run():
        method = getattr(wn.load(case / probe["folder"], "cpu"), probe["call"])
        return method(*probe["args"], **probe.get("options", {}))

    if case.name in WARNED_OF:
        with pytest.warns(wn.WarpNetWarning, match=WARNED_OF[case.name]):
            run()
    elif "field" in probe:
        assert getattr(run(), probe["field"]) == probe["expected"]
    else:
        result, expected = run(), np.array(probe["expected"])
        assert result.shape == expected.shape
        assert np.linalg.norm(result - expected) < 2e-4 * np.linalg.norm(expected)
