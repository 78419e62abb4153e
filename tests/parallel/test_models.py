"""A decoder that is split among ranks on the CPU gives what the whole one gives."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.parallel.checkpoints import DATA, GREEDY, IDS, assert_near, assert_same, widened
from tests.serve.running import Server
from tests.tasks import scripted
from warpnet.cli import main
from warpnet.models.sources import WeightSource

FAMILIES = [name.removeprefix("decoders/") for name in tiny.DECODERS]
FOREIGN = [
    *(f"quantized/{path.parent.name}" for path in sorted(DATA.glob("quantized/*/config.json"))),
    *("gguf/mixed.gguf", "gguf/qwen3.5-multimodal.gguf", "mixtures/gpt-oss-mxfp4", "mixtures/gpt-oss-mxfp4.gguf"),
]


def weight_bytes(model):
    return model._encoder._network.weight_bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return widened("qwen2", tmp_path_factory.mktemp("wide"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def whole(folder):
    return wn.load(folder, "cpu")


@pytest.fixture(scope="module", params=[2, 4])
def devices(request):
    return ["cpu"] * request.param


@pytest.fixture(scope="module")
def split(folder, devices):
    return wn.load(folder, devices)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name, tmp_path):
    folder = widened(name, tmp_path)
    whole = wn.load(folder, "cpu")
    for ranks in 2, 4:
        assert_same(wn.load(folder, ["cpu"] * ranks), whole, length=20 * ranks)


@pytest.mark.parametrize("keys", [2, 4])
def test_value_heads_that_take_the_key_heads_in_turn(tmp_path, devices, keys):
    folder = widened("qwen3.5-moe", tmp_path, _tiled_value_heads=True, linear_num_key_heads=keys)
    for quantize in None, "int8":
        assert_same(*(wn.load(folder, device, quantize=quantize) for device in (devices, "cpu")))


@pytest.mark.parametrize("name", FOREIGN)
def test_other_programs_formats(name):
    assert_same(wn.load(DATA / name, ["cpu", "cpu"]), wn.load(DATA / name, "cpu"), length=30)


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama-3", "int4"), ("gpt2", "int8"), ("llama", "fp8"), ("granite-moe", "int4")]
)
def test_quantising_and_saved_models(tmp_path, name, quantize):
    folder = widened(name, tmp_path)
    whole = wn.load(folder, "cpu", quantize=quantize)
    whole.save(tmp_path / "saved")
    assert_same(split := wn.load(folder, ["cpu"] * 2, quantize=quantize), whole)
    assert_same(wn.load(tmp_path / "saved", ["cpu"] * 4), whole)
    with pytest.raises(wn.UnsupportedError, match="load it on one to save it"):
        split.save(tmp_path / "other")


@pytest.mark.parametrize("name", ["block", "block-e8m0", "compressed-channel"])
def test_other_programs_fp8(tmp_path, name):
    """Its one head is read as four."""
    folder = shutil.copytree(DATA / "fp8" / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": config["head_dim"] // 4}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same(wn.load(folder, ["cpu"] * 4), wn.load(folder, "cpu"), length=30)


def test_an_adapter_is_merged_before_the_split():
    base, adapter = tiny.FOLDER / "decoders" / "llama-3", DATA / "adapters" / "all-linear"
    assert_same(*(wn.load(base, device, adapter=adapter) for device in ("cpu,cpu", "cpu")), length=30)


def test_a_rank_holds_its_share_of_the_weights_and_the_cache(tmp_path):
    folder = widened("llama", tmp_path, intermediate_size=512, num_key_value_heads=4, max_position_embeddings=64)
    whole, split = (wn.load(folder, device, "float16", quantize=None) for device in ("cpu", ["cpu"] * 4))
    assert weight_bytes(split) < 0.29 * weight_bytes(whole)
    for model in whole, split:
        model.generate(IDS[:9], max_new_tokens=2)
    assert 4 * split._generator.counters().cache_bytes == whole._generator.counters().cache_bytes > 0


def test_sampling_streaming_and_scores(split, whole):
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}
    assert split.generate(IDS[:9], **options).token_ids == whole.generate(IDS[:9], **options).token_ids
    pairs = [IDS[:80], IDS[3:5]], [IDS[80:90], IDS[:3]]
    assert_near(split.score(*pairs), whole.score(*pairs))
    assert_near(split.embed([IDS[:9], IDS[:30]]), whole.embed([IDS[:9], IDS[:30]]))


def test_a_prefix_is_reused(split, whole):
    split.generate(IDS[::-1], max_new_tokens=1)
    found, expected = (model.generate([*IDS[::-1], 7], max_new_tokens=5, **GREEDY) for model in (split, whole))
    assert (found.token_ids, found.reused_tokens) == (expected.token_ids, 128)


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_speculation(folder, devices, whole, draft):
    split = wn.load(folder, devices, speculate=folder if draft == "model" else draft, draft_tokens=3)
    found, expected = (model.generate(IDS[:20] * 3, max_new_tokens=30, **GREEDY) for model in (split, whole))
    assert found.token_ids == expected.token_ids and found.drafted_tokens > 0
    assert draft == "ngram" or found.accepted_tokens > 15


def test_an_fp8_cache_and_numpys_kernels(folder, devices):
    with wn.use_kernels("numpy"):
        assert_same(*(wn.load(folder, device, cache_dtype="fp8") for device in (devices, "cpu")), tolerance=1e-3)


def test_threads_share_it(split, whole):
    def ask(model, start):
        return model.generate(IDS[start:40], max_new_tokens=6, **GREEDY).token_ids, model.forward(IDS[start:9]).argmax()

    with ThreadPoolExecutor(4) as threads:
        found = [(ids, int(best)) for ids, best in threads.map(ask, [split] * 8, range(8))]
    assert found == [(ids, int(best)) for ids, best in map(ask, [whole] * 8, range(8))]


def test_it_names_its_devices_and_pickles(split, devices):
    again = pickle.loads(pickle.dumps(split))
    assert split.device == again.device == ",".join(devices) and split.forward([3]).device == "cpu"
    np.testing.assert_array_equal(again.forward(IDS[:5]).numpy(), split.forward(IDS[:5]).numpy())


def test_ranks_on_one_device_share_its_max_memory(folder, split, devices):
    with pytest.raises(wn.OutOfMemoryError, match="for each rank, but max_memory leaves"):
        wn.load(folder, devices, max_memory=len(devices) * weight_bytes(split))
    ceiling = len(devices) * weight_bytes(split) + (12 << 20)
    model = wn.load(folder, devices, max_memory=ceiling)
    model.generate_batch([[token] * 300 for token in range(40)], max_new_tokens=2)
    engine = model._generator.engine()
    used = weight_bytes(model) + engine.counters().cache_bytes + engine._budget.scratch_bytes
    assert 0.9 * ceiling < len(devices) * used <= ceiling


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    ("name", "settings", "ranks", "message"),
    [
        ("llama", {}, 3, "num_attention_heads is 8, which cannot be split among 3 devices"),
        ("llama", {"num_attention_heads": 6}, 3, "num_key_value_heads is 2, .* or is a multiple of it"),
        ("llama", {"intermediate_size": 66}, 4, "the MLP's intermediate_size is 66"),
        ("qwen3-moe", {"moe_intermediate_size": 66}, 4, "the experts' intermediate_size is 66"),
        ("qwen3.5", {"linear_num_value_heads": 6}, 4, "linear_num_value_heads is 6"),
    ],
)
def test_an_uneven_split_is_refused_before_a_matrix_is_read(
    tmp_path, monkeypatch, name, settings, ranks, message, quantize
):
    folder = widened(name, tmp_path, **settings)
    monkeypatch.delattr(WeightSource, "matrix")
    with pytest.raises(wn.UnsupportedError, match=message):
        wn.load(folder, ["cpu"] * ranks, quantize=quantize)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_an_encoder_is_refused(name):
    with pytest.raises(wn.UnsupportedError, match=f"only decoders are split among devices, and {name} is not one"):
        wn.load(tiny.FOLDER / name, ["cpu", "cpu"])
    assert wn.load(tiny.FOLDER / name, ["cpu"]).device == "cpu"


@pytest.mark.parametrize("device", [[], ["cpu"] * 65, ["auto", "auto"], ["cpu", 0], "cpu,", {"cpu"}, [["cpu"]]])
def test_a_bad_list_is_refused(folder, device):
    with pytest.raises(wn.InputError, match="device"):
        wn.load(folder, device)


def test_a_profile_is_refused(split):
    for call in (lambda: split.generate(IDS[:3], max_new_tokens=2)), (lambda: split.forward(IDS[:3])):
        with pytest.raises(wn.UnsupportedError, match="load it on one device to profile it"), wn.profile():
            call()


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A split that has a tokenizer and a chat template."""
    source = scripted.make_folder(tmp_path_factory.mktemp("parrot"))
    folder = widened("llama-3", tmp_path_factory.mktemp("talker"), vocab_size=wn.load(source)._encoder.vocab_size)
    for path in [*source.glob("tokenizer*"), *source.glob("chat*")]:
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def test_streams_and_constraints(talker, devices):
    split, whole = wn.load(talker, devices), wn.load(talker, "cpu")
    for options in {}, {"regex": "[a-f]{3}[k-t]{4}"}, {"choices": ["abc", "xyz"]}:
        options |= {"max_new_tokens": 12, "temperature": 0}
        assert "".join(split.stream("hello", **options)) == whole.generate("hello", **options).text != ""


def test_the_commands(talker, tmp_path, capfd):
    expected = wn.load(talker, "cpu").generate("hello", max_new_tokens=6, temperature=0).text
    assert not main(["generate", "hello", "-m", str(talker), "--device", "cpu,cpu", "-n6", "-t0", "-q"])
    assert capfd.readouterr().out.strip() == expected.strip()
    with Server(tmp_path, {"split": talker}, device="cpu,cpu") as server:
        reply = server.client.completions.create(model="split", prompt="hello", max_tokens=6, temperature=0)
        assert reply.choices[0].text == expected and "split is on cpu,cpu" in server.errors
