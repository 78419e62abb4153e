"""Quantising at load, saving the result, and what is refused."""

import json
import os
import pickle
import shutil
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import warpnet as wn
from benchmarks import quantization_quality as quality
from tests.models import tiny
from tests.models.test_families import assert_close
from tests.ops import quantized_cases
from tests.tasks import folders, scripted
from warpnet.backends import get_backend
from warpnet.checkpoint import Checkpoint
from warpnet.cli import main
from warpnet.core.operands import Quantized
from warpnet.models.layers import Projection
from warpnet.models.layers.delta import DeltaNet
from warpnet.quantize import calibration
from warpnet.tasks.loading import load_network

FORMS = ["int8", "int4"]
LLAMA, IDS = tiny.FOLDER / "decoders/llama", list(range(2, 42))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    wn.load(LLAMA, "cpu", quantize="int8").save(folder := tmp_path_factory.mktemp("saved"))
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", tiny.DECODERS)
def test_a_quantised_decoder_is_the_plain_one_with_nearby_weights(name, form, device):
    network = load_network(Checkpoint.open(tiny.FOLDER / name), get_backend(device), "float32", form).network
    # Both run on one device, so that they differ in the weights' form alone and not in the order of their sums.
    plain, stored = tiny.load(name, device), tiny.expected(name)

    def unpacked(matrix, exact):
        """Rounding a range of up to eight deviations errs by 8 / sqrt(12) of a deviation over the number of steps."""
        bits = int(matrix.format.name[-1])
        values, exact = quantized_cases.values(matrix.data.numpy(), exact.shape, bits, "float32"), exact.numpy()
        assert np.linalg.norm(values - exact) < 8 / 12**0.5 / (2**bits - 1) * np.linalg.norm(exact)
        return wn.tensor(values, device=device)

    def block(packed, exact, table=False):
        """`exact`, with the values of each quantised matrix that `packed` has anywhere in it."""
        if isinstance(packed, Quantized):
            assert packed.format.name == ("int8" if table else form)
            return unpacked(packed, exact)
        if isinstance(exact, DeltaNet):  # whose rows for `b` and `a` stay as they are
            whole, count = exact.inputs[0].weight, packed.inputs[0].weight.shape[0]
            large, small = Projection(whole.rows(0, count)), Projection(whole.rows(count, whole.shape[0]))
            return replace(exact, inputs=(block(packed.inputs[0], large), small), out=block(packed.out, exact.out))
        if not is_dataclass(exact):
            return exact
        assert not isinstance(packed, Projection) or isinstance(packed.weight, Quantized)
        names = [field.name for field in fields(exact)]
        return replace(
            exact, **{name: block(getattr(packed, name), getattr(exact, name), name == "tokens") for name in names}
        )

    embeddings = [name for name in ("embedding", "layer_embeddings") if hasattr(plain, name)]
    plain = replace(plain, **{name: block(getattr(network, name), getattr(plain, name)) for name in embeddings})
    plain = replace(plain, blocks=tuple(map(block, network.blocks, plain.blocks)))
    assert_close(tiny.run(network, stored, device)[0], tiny.run(plain, stored, device)[0], "float32")
    if plain.lm_head:
        unpacked(network.lm_head.weight, plain.lm_head.weight)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", tiny.DECODERS)
def test_every_decoder_saves_its_weights(name, form, device, tmp_path):
    model = wn.load(tiny.FOLDER / name, device, "float32", form)
    found = model.forward(IDS).numpy()
    model.save(tmp_path / "saved")
    again = wn.load(tmp_path / "saved", device, "float32")
    assert (again.quantize, again.can_generate, again.labels) == (form, model.can_generate, model.labels)
    assert_array_equal(again.forward(IDS).numpy(), found)
    assert_allclose(wn.load(tmp_path / "saved", "cpu").forward(IDS).numpy(), found, atol=1e-4 * abs(found).max())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_generation_follows_forward(form, dtype, device):
    model = wn.load(LLAMA, device, dtype, form)
    reply = model.generate(IDS, max_new_tokens=8, temperature=0, ignore_eos=True)
    logits = model.forward(IDS + reply.token_ids).numpy()[len(IDS) - 1 : -1]
    assert (logits.max(1) - logits[range(8), reply.token_ids] <= (1e-4 if dtype == "float32" else 0.1)).all()


def test_a_tied_head_is_held_and_saved_once(tmp_path):
    model = wn.load(tiny.FOLDER / "decoders/gpt2", "cpu", quantize="int4")
    network = model._generator._network
    assert network.lm_head.weight is network.embedding.tokens and network.embedding.tokens.format.name == "int8"
    model.save(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_large_steady_channel_does_not_magnify_the_heads_rounding(tmp_path, device, dtype):
    def as_in_gpt2(tensors):
        bias = tensors["transformer.ln_f.bias"].copy()
        bias[5] = 512
        return tensors | {"transformer.ln_f.bias": bias}

    def error(folder):
        exact, rough = (wn.load(folder, device, dtype, form).forward(IDS).numpy() for form in (None, "int8"))
        return np.linalg.norm(rough - exact)

    assert error(tiny.altered("decoders/gpt2", tmp_path, tensors=as_in_gpt2)) < 1.5 * error(
        tiny.FOLDER / "decoders/gpt2"
    )


def test_a_pickle_gives_the_same_weights(saved):
    for model in wn.load(LLAMA, "cpu", quantize="int4"), wn.load(saved, "cpu"):
        copy = pickle.loads(pickle.dumps(model))
        assert repr(copy) == repr(model) and f"quantize={model.quantize!r}" in repr(copy)
        assert_array_equal(copy.forward(IDS).numpy(), model.forward(IDS).numpy())


def test_a_save_keeps_the_tokenizer_and_needs_no_source_or_calibration(tmp_path, tmp_path_factory, monkeypatch, capsys):
    source = scripted.make_folder(tmp_path_factory.mktemp("source"))
    monkeypatch.setattr(calibration, "_generated", None)
    model = wn.load(source, "cpu", quantize="int4")
    expected = model.generate("a", max_new_tokens=5, temperature=0)
    assert main(["generate", "a", "-m", str(source), "--device=cpu", "--quantize=int4", "-n5", "-t0"]) == 0
    assert capsys.readouterr().out.strip() == expected.text.strip()
    shutil.rmtree(source)
    model.save(tmp_path / "saved")
    monkeypatch.setattr("warpnet.quantize.loading.calibrate", None)
    again = wn.load(tmp_path / "saved", "cpu", quantize="int4")
    assert again.generate("a", max_new_tokens=5, temperature=0) == expected and again.can_chat == model.can_chat
    again.save(tmp_path / "twice")
    assert_array_equal(wn.load(tmp_path / "twice", "cpu").forward([1]).numpy(), model.forward([1]).numpy())


def test_a_save_keeps_the_modules_after_the_transformer(tmp_path):
    source = folders.make_folder(tmp_path / "source", **folders.logit_score(true_token_id=20, false_token_id=3))
    wn.load(source, "cpu", quantize="int8").save(tmp_path / "saved")
    model = wn.load(tmp_path / "saved", "cpu")
    logits = model.forward(IDS).numpy()[-1]
    assert_allclose(model.logits(IDS), [logits[20] - logits[3]], atol=1e-4)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_changes_nothing(saved, tmp_path, monkeypatch, earlier, fault):
    def fail(arrays, path, metadata):
        path.write_bytes(b"half")
        raise fault

    model, target = wn.load(LLAMA, "cpu", quantize="int4"), tmp_path / "model"
    if earlier:
        shutil.copytree(saved, target)
    before = contents(tmp_path), os.listdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises((wn.InputError, KeyboardInterrupt)):
        patch.setattr("safetensors.numpy.save_file", fail)
        model.save(target)
    assert (contents(tmp_path), os.listdir(tmp_path)) == before
    model.save(target)
    assert wn.load(target, "cpu").quantize == "int4"


def test_a_save_never_overwrites_anything_else(tmp_path):
    source = tiny.altered("decoders/llama", tmp_path)
    model, before = wn.load(source, "cpu", quantize="int8"), contents(tmp_path)
    for target in source, tmp_path, source / "config.json", None, "":
        with pytest.raises(wn.InputError, match="save: "):
            model.save(target)
    with pytest.raises(wn.UnsupportedError, match="is not quantised"):
        wn.load(source, "cpu").save(tmp_path / "plain")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("form", ["int3", "INT4", "", 4, True, ["int4"]])
def test_an_unknown_format_is_named(form):
    with pytest.raises(wn.UnsupportedError, match=r"use 'int8', 'int4'") as caught:
        wn.load(LLAMA, "cpu", quantize=form)
    assert repr(form) in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({"quant_method": "quark"}, "quark"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
    ],
)
@pytest.mark.parametrize("form", [None, "int4"])
def test_another_librarys_checkpoint_is_named(tmp_path, settings, name, form):
    with pytest.raises(wn.UnsupportedError, match=f"quantised by {name}"):
        wn.load(tiny.altered("decoders/llama", tmp_path, config={"quantization_config": settings}), "cpu", None, form)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"warpnet_version": "2"}, "'warpnet_version' is '2'.*upgrade"),
        ({"warpnet_format": "int2"}, "'warpnet_format' is 'int2'"),
        ({"warpnet_format": "int4"}, "q_proj.k_proj.v_proj.weight' has shape"),
    ],
)
def test_a_save_of_another_version_or_format_is_named(saved, tmp_path, change, message):
    path = shutil.copytree(saved, tmp_path / "copy") / "model.safetensors"
    with safe_open(saved / path.name, "np") as file:
        save_file(load_file(saved / path.name), path, file.metadata() | change)
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(path.parent, "cpu")


def test_other_refusals(saved, bert_folder, tmp_path):
    assert json.loads((saved / "config.json").read_text())["quantization_config"] == {"quant_method": "warpnet"}
    with pytest.raises(wn.UnsupportedError, match="was saved in int8"):
        wn.load(saved, "cpu", quantize="int4")
    with pytest.raises(wn.UnsupportedError, match="bert is an encoder, which takes only"):
        wn.load(bert_folder, "cpu", quantize="int4")
    name = "model.layers.0.self_attn.o_proj.weight"
    spoilt = tiny.altered("decoders/llama", tmp_path, tensors=lambda all_: all_ | {name: all_[name] * np.nan})
    with pytest.raises(wn.NumericError, match=r"layers\.0\.mlp\.gate_proj\+up_proj\.weight"):
        wn.load(spoilt, "cpu", quantize="int4")


def test_a_model_too_large_to_load_plainly_loads_quantised(monkeypatch):
    weights = sum(array.size for array in load_file(LLAMA / "model.safetensors").values())
    monkeypatch.setattr(type(get_backend("cpu")), "free_bytes", lambda backend: int(1.95 * weights))
    with pytest.raises(wn.OutOfMemoryError, match="quantize='int4'"):
        wn.load(LLAMA, "cpu")
    assert wn.load(LLAMA, "cpu", quantize="int8").quantize == "int8"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "form", "limit"),
    [(quality.MODEL, "int8", 0.01), (quality.MODEL, "int4", 0.14), ("distilbert/distilgpt2", "int8", 0.01)],
)
def test_a_real_model_is_faithful(name, form, limit, device):
    texts = quality.held_out()[:3]
    models = wn.load(name, "cpu"), wn.load(name, device, quantize=form)
    assert quality.divergence(*(quality.log_probabilities(model, texts) for model in models))[0] < limit
