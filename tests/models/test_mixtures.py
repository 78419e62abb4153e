"""What is particular to mixtures of experts: their settings, the forms of their checkpoints, and their calibration."""

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.ops.expert_cases import make_experts
from tests.ops.inputs import Inputs
from warpnet.quantize.experts import hidden_importance

MIXTRAL, QWEN, GPT_OSS = "decoders/mixtral-windowed", "decoders/qwen3-moe", "decoders/gpt-oss"


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (MIXTRAL, {"num_experts_per_tok": 4}, "at most the number of experts, 3"),
        (MIXTRAL, {"num_local_experts": 10**9}, "the limit is 512"),
        (MIXTRAL, {"num_local_experts": 64, "num_experts_per_tok": 17}, "the limit is 16"),
        (MIXTRAL, {"num_local_experts": 4}, r"no tensor 'layers\.0\.block_sparse_moe\.experts\.3\.w1\.weight'"),
        (QWEN, {"mlp_only_layers": "1"}, "a list of layers' indices"),
        (GPT_OSS, {"swiglu_limit": 0}, "swiglu_limit"),
    ],
)
def test_a_wrong_setting_is_named(name, config, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=message):
        tiny.load(tiny.altered(name, tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "parts"), [(MIXTRAL, ("w1", "w3", "w2")), (QWEN, ("gate_proj", "up_proj", "down_proj"))]
)
def test_experts_may_be_stacked_as_transformers_holds_them_in_memory(name, parts, tmp_path):
    def stacked(tensors):
        tensors = {key.replace("block_sparse_moe", "mlp"): x for key, x in tensors.items()}
        for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            gate, up, down = (
                np.stack([tensors.pop(key) for key in sorted(tensors) if key.startswith(layer) and f".{part}." in key])
                for part in parts
            )
            tensors |= {f"{layer}.gate_up_proj": np.concatenate([gate, up], 1), f"{layer}.down_proj": down}
        return tensors

    assert tiny.hidden_error(name, tiny.altered(name, tmp_path, tensors=stacked)) < 2e-5


def test_gpt_oss_has_yarn_and_alternate_windows_by_default(tmp_path):
    network = tiny.load(tiny.altered(GPT_OSS, tmp_path, drop=("rope_parameters", "layer_types")))
    assert [block.attention.scores.window for block in network.blocks] == [20, None]
    assert network.max_tokens == 32 * 4096


def test_an_expert_that_no_token_chose_has_columns_that_count_alike():
    op = make_experts(Inputs("cpu", "float32"), 2, 9, 2, (64, 64))[0]
    chosen = np.argsort(-op.logits.run().numpy())[:, :2]
    importance = hidden_importance(op, op.up)
    assert [bool(row.std()) for row in importance] == [expert in chosen for expert in range(9)]
    assert np.allclose(importance.mean(1), 1)


def test_an_expert_that_calibration_never_reaches_is_still_close(device, tmp_path):
    def shunned(tensors):
        tensors["model.layers.0.mlp.router.bias"][1] = -100
        return tensors

    folder = tiny.altered(GPT_OSS, tmp_path, tensors=shunned)
    wn.load(folder, device, "float32", quantize="int4").save(tmp_path / "saved")
    packed, plain = (tiny.load(path).blocks[0].mlp.down for path in (tmp_path / "saved", folder))
    values, exact = packed.format.decode(packed.data.numpy(), 64, "float32")[64:128], plain.numpy()[64:128]
    assert np.linalg.norm(values - exact) < 0.12 * np.linalg.norm(exact)


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.04), ("fp8", 0.16), ("int4", 0.35)])
@pytest.mark.parametrize("name", [GPT_OSS, "decoders/granite-moe", "decoders/gemma4-experts", "decoders/qwen3.5-moe"])
def test_experts_in_each_format_are_close_and_survive_a_save(name, quantize, error, device, tmp_path):
    """Random weights suffer more from rounding than trained ones do."""
    model, ids = wn.load(tiny.FOLDER / name, device, "float32", quantize), list(range(40))
    model.save(tmp_path / "saved")
    found, saved, wanted = (
        each.forward(ids).numpy()
        for each in (model, *(wn.load(path, device, "float32") for path in (tmp_path / "saved", tiny.FOLDER / name)))
    )
    assert np.array_equal(saved, found)
    assert np.linalg.norm(found - wanted) < error * np.linalg.norm(wanted)
