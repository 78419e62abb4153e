"""LoRA adapters against peft's stored outputs, by each way of loading one; and those that must be refused."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.models import tiny
from tests.models.test_families import assert_close
from tests.tasks import folders
from tests.tasks.encode import heads
from warpnet.cli import main
from warpnet.core import dtypes

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

ADAPTERS = Path(__file__).parents[1] / "data" / "adapters"
NAMES = sorted(path.parent.name for path in ADAPTERS.glob("*/adapter_config.json"))
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def base_of(name):
    return tiny.FOLDER / json.loads((ADAPTERS / name / CONFIG).read_text())["base_model_name_or_path"]


def copied(name, folder, tensors=None, **settings):
    """The adapter in `folder`, naming its base by a full path, with `settings` and `tensors` merged in."""
    shutil.copytree(ADAPTERS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / CONFIG).read_text()) | {"base_model_name_or_path": str(base_of(name))}
    (folder / CONFIG).write_text(json.dumps(config | settings))
    arrays = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({key: array for key, array in arrays.items() if array is not None}, folder / WEIGHTS)
    return folder


def outputs(model, name):
    """The model's output and peft's."""
    stored = load_file(ADAPTERS / name / "expected.safetensors")
    ids = stored["ids"].tolist()
    return model.logits(ids) if "classifier" in name else model.forward(ids).numpy(), stored["output"]


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
@pytest.mark.parametrize("name", NAMES)
def test_matches_peft(name, device, dtype):
    model = wn.load(base_of(name), device, dtype, adapter=ADAPTERS / name)
    assert_close(*outputs(model, name), dtype)
    assert model.can_generate == ("decoders" in str(base_of(name)) and "classifier" not in name)


@pytest.mark.parametrize("name", ["all-linear", "bert"])
@pytest.mark.parametrize("way", ["argument", "alone", "beside"])
def test_each_way_gives_the_same_and_pickles(name, way, tmp_path):
    folder = copied(name, tmp_path)
    if way == "beside":
        shutil.copytree(base_of(name), copied(name, folder, base_model_name_or_path="./absent"), dirs_exist_ok=True)
    model = wn.load(base_of(name), "cpu", adapter=folder) if way == "argument" else wn.load(folder, "cpu")
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert_close(*outputs(copy, name), "float32")


@pytest.mark.parametrize(
    "name", ["all-linear", "biases", "more-tokens", "tied-head", "decoder-classifier", "gpt-oss-experts"]
)
def test_it_is_merged_before_quantising_and_a_save_needs_it_no_more(name, device, tmp_path):
    model = wn.load(copied(name, tmp_path / "adapter"), device, "float32", "int8")
    found, wanted = outputs(model, name)
    assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)
    model.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "adapter")
    assert np.array_equal(outputs(wn.load(tmp_path / "saved", device, "float32"), name)[0], found)
    with pytest.raises(wn.UnsupportedError, match="merged into unquantised weights"):
        wn.load(tmp_path / "saved", device, adapter=ADAPTERS / name)


def test_the_adapters_tokenizer_and_modules_win_and_are_saved(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    folders.make_folder(base, "decoders/llama-3", files={folders.TOKENIZER: {"chat_template": "a"}})
    modules, files = [folders.pooling(["cls", "max"], embedding_dimension=32)], {"chat_template": "b"}
    folders.make_folder(adapter, "decoders/llama-3", modules=modules, files={folders.TOKENIZER: files})
    for path in (*adapter.glob("model*"), adapter / "config.json"):
        path.unlink()
    wn.load(base, "cpu", quantize="int8", adapter=copied("dora", adapter)).save(tmp_path / "saved")
    for model, prompt, dimension in [
        (wn.load(base, "cpu", adapter=ADAPTERS / "dora"), "a", 32),
        (wn.load(base, "cpu", adapter=adapter), "b", 64),
        (wn.load(tmp_path / "saved", "cpu"), "b", 64),
    ]:
        assert (model.chat_prompt([{"role": "user", "content": "c"}]), model.dimension) == (prompt, dimension)


def test_the_commands_take_an_adapter(tmp_path, capsys):
    folders.make_folder(tmp_path, "decoders/llama-3")
    options = "-m", str(tmp_path), "--device", "cpu", "--adapter", str(ADAPTERS / "all-linear")
    plain, model = wn.load(tmp_path, "cpu"), wn.load(tmp_path, "cpu", adapter=ADAPTERS / "all-linear")
    wanted, other = (it.generate("the cat", max_new_tokens=8).text for it in (model, plain))
    assert main(["generate", "the cat", "-n", "8", *options]) == 0
    assert capsys.readouterr().out.strip() == wanted.strip() != other.strip()
    assert main(["embed", "the cat", "-o", str(tmp_path / "vectors.npy"), *options]) == 0
    assert_close(np.load(tmp_path / "vectors.npy"), model.embed(["the cat"]), "float32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'peft_type' is 'IA3'"),
        ({"peft_type": "PREFIX_TUNING"}, "'PREFIX_TUNING'"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "'task_type'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*base model's weights"),
        ({"alora_invocation_tokens": [3]}, "'alora_invocation_tokens'"),
        ({"trainable_token_indices": [3]}, "'trainable_token_indices'"),
        ({"layer_replication": [[0, 1]]}, "'layer_replication'"),
        ({"lora_bias": True}, "'lora_bias'"),
        ({"alpha_pattern": {"(a+)+": 1}}, "a pattern may have"),
        ({"alpha_pattern": {"[": 1}}, "regular expressions"),
        ({"r": 4}, "the rank in adapter_config.json, 4"),
        ({"use_dora": True}, "implies A, B, magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./absent"}, "names a base model, but ./absent"),
        ({"base_model_name_or_path": str(ADAPTERS / "dora")}, "an adapter too"),
        ({"base_model_name_or_path": str(tiny.FOLDER / "decoders/llama")}, r"updates .* as \(32, 32\), but it is"),
        ({"base_model_name_or_path": str(tiny.FOLDER / "bert")}, "there is no such tensor"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": None}}, "implies A, B"),
        ({"tensors": {f"{Q_PROJ}.lora_E": np.ones(2)}}, "lora_E', which no plain LoRA has"),
        ({"tensors": {"base_model.model.v_head.weight": np.ones(2)}}, "'v_head.weight'"),
    ],
)
def test_refused_by_name(changes, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(copied("all-linear", tmp_path, **changes), "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_version": "0.18.1"}, "'target_parameters' .* before 0.19"),
        ({"peft_version": None}, "before 0.19"),
        ({"target_parameters": ["gate_up_proj_bias"]}, "'target_parameters' .* stacks of experts"),
        ({"rank_pattern": {"gate_up_proj": 2}}, "as 6 experts .* has 3"),
    ],
)
def test_an_update_to_experts_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(copied("mixtral-experts", tmp_path, **changes), "cpu")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (base_of("dora"), {"adapter": [ADAPTERS / "dora"]}, "one LoRA adapter's hub name or folder"),
        (base_of("dora"), {"adapter": base_of("dora")}, "has no adapter_config.json"),
        (base_of("dora"), {"adapter_revision": "main"}, "needs adapter too"),
        (ADAPTERS / "patterns", {"adapter": ADAPTERS / "dora"}, "an adapter of its own"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(wn.WarpNetError, match=message):
        wn.load(model, "cpu", **options)


def test_a_masked_language_head_is_refused_once_its_embedding_is_adapted(tmp_path):
    model = wn.load(folders.make_folder(tmp_path, "bert-awkward"), "cpu", adapter=ADAPTERS / "bert")
    with pytest.raises(wn.UnsupportedError, match="masked-language head may share"):
        model.fill_mask("the [MASK] sat")


def test_an_update_to_a_tied_masked_language_head_is_applied_or_refused(tmp_path):
    base, adapter = heads.make_folder(tmp_path / "base", "fill_mask"), tmp_path / "adapter"
    stored, layer, text = load_file(base / "model.safetensors"), "cls.predictions.decoder", "the [MASK] sat"
    table = next(array for name, array in stored.items() if "word_embeddings" in name).astype(np.float32)
    a, b = folders.weights(2, table.shape[1]), folders.weights(len(table), 2)
    adapter.mkdir()
    (adapter / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    save_file({f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}, adapter / WEIGHTS)
    with pytest.raises(wn.UnsupportedError, match="stored only as the token embedding"):
        wn.load(base, "cpu", adapter=adapter).fill_mask(text)

    save_file(stored | {f"{layer}.weight": table}, base / "model.safetensors")
    found = wn.load(base, "cpu", adapter=adapter).fill_mask(text)
    assert found != pytest.approx(wn.load(base, "cpu").fill_mask(text), rel=1e-3)
    save_file(stored | {f"{layer}.weight": table + b @ a}, base / "model.safetensors")
    assert found == pytest.approx(wn.load(base, "cpu").fill_mask(text), rel=1e-4)


def test_a_pickled_adapter_is_refused(tmp_path):
    (copied("dora", tmp_path) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(wn.UnsupportedError, match="no pickles"):
        wn.load(tmp_path, "cpu")


def test_an_unknown_setting_is_warned_of(tmp_path):
    with pytest.warns(wn.WarpNetWarning, match="'use_newest'"):
        wn.load(copied("dora", tmp_path, use_newest=True), "cpu")
