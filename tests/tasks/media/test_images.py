import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.tasks.folders import PROCESSORS, TINY, VIT, make_folder, pictures, pixels

RGB = pixels(50, 40, 3)


@pytest.fixture(scope="module")
def vit(device):
    return wn.load(TINY / "vit", device, "float32")


def encoded(array, **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize("name", PROCESSORS)
def test_matches_transformers(load, answers, device, name):
    model = load(device, base="vit", files=PROCESSORS[name])
    assert_allclose(model.logits(pictures()), answers[f"image_logits/{name}"], atol=1e-4)
    assert_allclose(model.logits(pixels(32, 32, 3)), answers[f"image_logits/{name}"][1], atol=1e-4)


def test_every_form_of_one_image(vit, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(encoded(RGB))
    turned = Image.Exif()
    turned[0x0112] = 6  # the orientation tag: turn a quarter clockwise to view
    forms = [
        *(path, str(path), encoded(RGB), io.BytesIO(encoded(RGB)), encoded(np.rot90(RGB), exif=turned)),
        Image.open(io.BytesIO(encoded(np.rot90(RGB), exif=turned))),
        *(RGB, RGB / 255, RGB.astype(np.float32), RGB.astype(np.int64), RGB.transpose(2, 0, 1)),
        np.dstack([RGB, pixels(50, 40)]),
    ]
    expected = vit.logits(Image.fromarray(RGB))
    assert_allclose(vit.logits(forms), [expected] * len(forms), atol=1e-4)
    for form in forms:
        assert_allclose(vit.logits(form), expected, atol=1e-4)


def test_grey_forms(vit):
    grey = pixels(32, 32)
    forms = [
        grey,
        grey[..., None],
        grey[None],
        encoded(grey.astype(np.uint16) * 257),
        Image.fromarray(np.float32(grey / 255)),
    ]
    assert_allclose(vit.logits(forms), [vit.logits(np.dstack([grey] * 3))] * len(forms), atol=1e-4)


@pytest.mark.parametrize("size", [32, 20])
def test_many_images_keep_their_order(vit, size):
    kinds = pixels(5 * size, size, 3).reshape(5, size, size, 3)
    picks = np.random.default_rng(0).integers(5, size=41 if vit.device == "cpu" else 1041)
    expected = vit.logits(kinds)[picks]
    assert_allclose(vit.logits(kinds[picks]), expected, atol=1e-4)
    assert_allclose(vit.logits(list(kinds[picks])), expected, atol=1e-4)
    assert_allclose(vit.logits(kinds[picks][::-1]), expected[::-1], atol=1e-4)


@pytest.mark.parametrize("name", ["vit", "vit-awkward"])
def test_forward_takes_pixel_values(device, name):
    model, stored = wn.load(TINY / name, device, "float32"), load_file(TINY / name / "expected.safetensors")
    values = (stored["pixels"] * stored["scale"] + stored["offset"]).transpose(0, 3, 1, 2)
    hidden = model.forward(values).numpy()
    assert_allclose(np.concatenate(hidden)[stored["rows"]], stored["hidden"], atol=1e-4)
    assert_allclose(model.forward(wn.tensor(values[1])).numpy(), hidden[1], atol=1e-4)
    assert_allclose(model.embed(stored["pixels"]), model.forward(stored["pixels"]).numpy().mean(1), atol=1e-4)


def test_results(vit):
    assert vit.takes_images and vit.classify([]) == [] and vit.embed([]).shape == (0, 64)
    assert sum(vit.classify(RGB).values()) == pytest.approx(1)
    assert [len(row) for row in vit.classify([RGB, RGB], top_k=2)] == [2, 2]


class OnADevice:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("copy it first")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("absent.png", "absent.png"),
        (__file__, "test_images.py.*is not an image"),
        (b"junk", "not an image"),
        (encoded(RGB)[:200], "truncated"),
        (None, "None, not an image"),
        (np.zeros((8, 8, 5), np.uint8), r"shape \(8, 8, 5\)"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (RGB / 127.5 - 1, "only `forward` takes normalised"),
        (np.full((8, 8), np.nan), "nan"),
        (OnADevice(), "on the host: copy it first"),
    ],
    ids=range(10),
)
def test_a_bad_image_is_named(vit, bad, message):
    with pytest.raises(wn.WarpNetError, match=f"input 1 .*{message}") as caught:
        vit.classify([RGB, bad])
    assert caught.value.index == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"size": 64}, "size"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"image_mean": [0.5]}, "image_mean"),
        ({"image_processor_type": "DonutImageProcessor"}, "Donut"),
        ({"do_resize": False}, "does not resize"),
    ],
)
def test_processor_settings_are_refused_by_name(load, settings, named):
    with pytest.raises(wn.WarpNetError, match=named):
        load(base="vit", files={"preprocessor_config.json": VIT | settings}).classify(RGB)


def test_text_arguments_are_refused(vit):
    with pytest.raises(wn.UnsupportedError, match="takes images"):
        vit.rerank("a", ["b"])
    with pytest.raises(wn.InputError, match="takes images"):
        vit.embed(RGB, prompt="a")
    with pytest.raises(wn.InputError, match=r"shape \(3, 32, 32\)"):
        vit.forward(np.zeros((32, 32, 3), np.float32))


@pytest.mark.parametrize("count", [1, 5])
def test_a_softmax_on_the_device_gives_the_hosts_answers(vit, monkeypatch, count):
    images = pixels(count * 32, 32, 3).reshape(count, 32, 32, 3)
    expected = vit.classify(images)
    monkeypatch.setattr("warpnet.tasks.model._MANY_LABELS", 1)
    for top_k in (None, 2):
        for found, wanted in zip(vit.classify(images, top_k=top_k), expected, strict=True):
            assert list(found) == list(wanted)[:top_k]
            assert_allclose(list(found.values()), list(wanted.values())[:top_k], rtol=1e-5)


@pytest.mark.parametrize("spread", [0.01, 200])
@pytest.mark.parametrize("top_k", [1, 5, 50, 1000, None])
def test_many_labels_follow_their_logits_and_ties_their_classes(tmp_path, device, spread, top_k):
    """With the larger spread, all but the best three probabilities are 0."""
    bias = np.random.default_rng(0).permutation(120) // 3 * np.float32(spread)
    names = {"id2label": {index: f"class {index}" for index in range(120)}, "label2id": None}
    file = make_folder(tmp_path, "vit", files={"config.json": names}) / "model.safetensors"
    head = {"classifier.weight": np.zeros((120, 64), np.float32), "classifier.bias": np.float32(bias)}
    save_file(load_file(file) | head, file)
    model, images = wn.load(tmp_path, device, "float32"), pixels(96, 32, 3).reshape(3, 32, 32, 3)
    order = sorted(range(120), key=lambda index: -bias[index])[:top_k]
    odds = np.exp(bias - bias.max())
    results = [*model.classify(images, top_k=top_k), *model.classify(iter(images), top_k=top_k)]
    for result in (*results, model.classify(images[0], top_k=top_k)):
        assert list(result) == [f"class {index}" for index in order]
        assert_allclose(list(result.values()), odds[order] / odds.sum(), rtol=1e-5, atol=1e-38)
    assert model.classify(images[:0], top_k=top_k) == []


def test_a_batch_too_large_for_one_copying_thread(vit):
    kinds = pixels(5 * 32, 32, 3).reshape(5, 32, 32, 3)
    picks = np.arange(512) % 5
    assert_allclose(vit.logits(kinds[picks]), vit.logits(kinds)[picks], atol=1e-4)
