"""ResNet, DINOv2, CLIP and SigLIP against transformers' stored answers, from pictures and texts to vectors."""

import json
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import warpnet as wn
from tests.models.vision import FOLDER, REAL, TEXTS, TINY, answers, pictures, scene
from warpnet.checkpoint import Checkpoint, Config
from warpnet.tasks.text.added_tokens import AddedTokens
from warpnet.tasks.text.tokenizer_classes import CLASSES

# Of the distance to float32's answer, as a share of its length: a few roundings in each of about ten layers.
ERRORS = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
BOTH = ("clip", "clip-early", "siglip")


def assert_near(found, wanted, dtype="float32"):
    assert found.shape == wanted.shape
    assert np.linalg.norm(found - wanted) <= ERRORS[dtype] * np.linalg.norm(wanted)


def check_tiny(name, device, dtype):
    model, stored = wn.load(FOLDER / name, device, dtype), answers(name)
    assert model.takes_images and model.takes_texts == (name in BOTH) and model.dimension == stored["images"].shape[1]
    assert_near(model.embed(pictures()), stored["images"], dtype)
    assert_near(model.embed(pictures()[1]), stored["images"][1], dtype)
    if model.labels:
        assert_near(model.logits(pictures()), stored["logits"], dtype)
    if name in BOTH:
        assert_near(model.embed(TEXTS), stored["texts"], dtype)
        assert_near(model.embed(TEXTS[0]), stored["texts"][0], dtype)
        assert_near(model.embed(stored["ids"]), stored["texts"], dtype)
        assert_near(model.embed(model.tokenize(TEXTS[1])), stored["texts"][1], dtype)


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("name", TINY)
def test_a_tiny_checkpoint(device, name, dtype):
    check_tiny(name, device, dtype)


@pytest.mark.hub
def test_resnet_50(device):
    model, (wanted,) = wn.load(REAL[0], device, "float32"), answers(REAL[0])["logits"]
    assert_allclose(model.logits(scene(300, 451)), wanted, atol=1e-3)
    assert next(iter(model.classify(scene(300, 451)))) == model.labels[wanted.argmax()]


@pytest.mark.hub
def test_dinov2_small(device):
    assert_allclose(wn.load(REAL[1], device, "float32").embed([scene(300, 451)]), answers(REAL[1])["images"], atol=1e-3)


@pytest.fixture(scope="module")
def clip():
    return wn.load(FOLDER / "clip", "cpu")


def test_texts_and_images_share_a_call(clip, tmp_path):
    texts, images = answers("clip")["texts"], answers("clip")["images"]
    pictures()[0].save(path := tmp_path / "picture.PNG")
    inputs = [TEXTS[0], pictures()[1], path, TEXTS[1], str(path), np.asarray(pictures()[2]), path.read_bytes()]
    assert_near(clip.embed(inputs), np.array([texts[0], images[1], images[0], texts[1], *images[[0, 2, 0]]]))
    assert_near(clip.embed(np.asarray(pictures()[0])), images[0])
    assert_near(pickle.loads(pickle.dumps(clip)).embed(TEXTS), texts)
    assert clip.embed([]).shape == (0, 10)
    assert clip.forward("a cat").shape == (4, 16) and clip.forward(path).shape == (17, 24)
    assert clip.decode(clip.tokenize("A cat")) == "a cat"


def test_the_caller_can_say_what_a_string_is(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(wn.WarpNetWarning, match="names no file"):
        as_text = clip.embed("cat.png")
    with pytest.raises(wn.MissingFileError, match="input 0"):
        clip.embed("cat.png", strings="paths")
    pictures()[0].save("cat.png")
    assert_near(clip.embed("cat.png", strings="texts"), as_text)
    assert_near(clip.embed("cat.png"), answers("clip")["images"][0])


def test_refusals(clip):
    with pytest.raises(wn.InputError, match="input 2 is not an image") as caught:
        clip.embed(["a cat", pictures()[0], b"not a picture"])
    assert caught.value.index == 2
    with pytest.raises(wn.WarpNetError, match="end token, 83"):
        clip.embed([82, 5, 6])
    with pytest.raises(wn.UnsupportedError, match="none for a token"):
        clip.embed_tokens("a cat")
    with pytest.raises(wn.UnsupportedError, match="no classification head"):
        clip.classify(pictures()[0])
    with pytest.raises(wn.InputError, match="strings must be"):
        wn.load(FOLDER / "resnet", "cpu").embed("a cat", strings="texts")


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_long_text_is_cut_and_keeps_its_end_token(name):
    model = wn.load(FOLDER / name, "cpu")
    with pytest.warns(wn.TruncationWarning):
        assert_near(model.embed("a " * 50), model.embed("a " * (22 if name == "clip" else 23)))


@pytest.mark.parametrize(
    ("name", "file", "changes", "named"),
    [
        ("resnet", "config.json", {"layer_type": "wide"}, "layer_type"),
        ("resnet", "config.json", {"depths": [2]}, "depths"),
        ("resnet", "config.json", {"model_type": None, "pretrained_cfg": {"crop_pct": 0.95}}, "timm's format"),
        ("resnet", "preprocessor_config.json", None, "preprocessor_config.json is missing"),
        ("dinov2", "preprocessor_config.json", {"do_center_crop": False}, "a height and a width"),
        ("dinov2", "preprocessor_config.json", {"crop_size": 3}, "patch_size"),
        ("clip", "preprocessor_config.json", {"crop_size": 20}, "crop_size"),
        ("clip", "config.json", {"architectures": ["CLIPForImageClassification"]}, "no classifier"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, name, file, changes, named):
    path = shutil.copytree(FOLDER / name, tmp_path / name) / file
    if changes is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(wn.WarpNetError, match=named):
        wn.load(path.parent, "cpu")


@pytest.mark.filterwarnings("error")
def test_siglips_unused_padding_token_brings_no_warning(tmp_path):
    path = shutil.copytree(FOLDER / "siglip", tmp_path / "siglip") / "tokenizer.json"
    stored = json.loads(path.read_text("utf-8"))
    (end,) = stored["added_tokens"]
    path.write_text(json.dumps(stored | {"added_tokens": [end | {"id": 0, "content": "<pad>"}, end]}))
    listed = {end.pop("id"): end}
    settings = json.loads((path := path.with_name("tokenizer_config.json")).read_text("utf-8"))
    path.write_text(json.dumps(settings | {"added_tokens_decoder": listed, "tokenizer_class": "SiglipTokenizer"}))
    assert wn.load(path.parent, "cpu").tokenize("a") == wn.load(FOLDER / "siglip", "cpu").tokenize("a")


@pytest.mark.parametrize(("name", "op"), [("resnet", "conv 3x3 + relu"), ("dinov2", "mean"), ("siglip", "select")])
def test_a_pass_can_be_profiled(name, op):
    model = wn.load(FOLDER / name, "cpu")
    with wn.profile() as report:
        (model.logits if model.labels else model.embed)(pictures())
    assert op in {row.name for row in report.passes[0].rows}


def test_another_tokenizers_lost_padding_token_brings_a_warning():
    added = AddedTokens(Checkpoint.open(FOLDER / "siglip"), Config({"added_tokens_decoder": {}}, "settings"), {})
    with pytest.warns(wn.WarpNetWarning, match="lacks .'<pad>'"):
        added.merged([{"id": 0, "content": "<pad>"}], CLASSES["XLMRoberta"])
