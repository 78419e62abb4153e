"""The forms that inputs take, bad inputs, and a model's life."""

import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.tasks.folders import TEXTS, TINY, make_folder, pixels, pooling

IDS = [[2, 5, 6, 3], [2, 8, 9, 3]]
SHORT = TEXTS[:-1]


def test_forms_of_token_ids(bert):
    expected = bert.embed(["the cat", "sat query"])
    arrays = [np.array(IDS, dtype) for dtype in (np.int64, np.int32, np.uint8, ">i4")]
    mixed = [IDS[0], np.array(IDS[1], np.uint64)]
    for inputs in (IDS, *arrays, np.asfortranarray(IDS), wn.tensor(IDS), mixed, map(tuple, IDS), map(wn.tensor, IDS)):
        assert_allclose(bert.embed(inputs), expected, atol=1e-5)
    for one in (IDS[0], tuple(IDS[0]), arrays[0][0], list(arrays[0][0]), "the cat"):
        assert bert.embed(one).shape == (64,)
        assert_allclose(bert.embed(one), expected[0], atol=1e-5)


def test_only_a_tokenizers_padding_is_refused(bert, load):
    assert bert.embed([[0, 0], [2, 0], [5, 3, 0], [2, 0, 3]]).shape == (4, 64)
    assert bert.forward([2, 5, 3, 0]).shape == (4, 64)
    with pytest.raises(wn.InputError, match=r"input 1 ends in padding \(id 1\)"):
        load(base="roberta").logits([[0, 9, 1, 2], [0, 9, 2, 1]])


def test_forms_of_texts(bert):
    expected = bert.embed(SHORT)
    for inputs in (tuple(SHORT), iter(SHORT), np.array(SHORT), np.array(SHORT, object), list(np.array(SHORT))):
        assert_array_equal(bert.embed(inputs), expected)
    assert bert.embed(("a", "b")).shape == (2, 64)


def test_forms_of_pairs(bert):
    expected = bert.classify([("a", "b")])
    assert bert.classify([["a", "b"]]) == bert.classify(np.array([["a", "b"]])) == expected
    assert [bert.classify(("a", "b"))] == [bert.classify({"text": "a", "text_pair": "b"})] == expected
    assert len(bert.classify(["a", "b"])) == 2


def test_top_k_and_logits(bert):
    everything = bert.classify("cat")
    assert list(everything) == [bert.labels[index] for index in np.argsort(-bert.logits("cat"))]
    for count in (1, 2, 3, 9):
        assert list(bert.classify("cat", top_k=count).items()) == list(everything.items())[:count]


def test_nothing_in_gives_nothing_out(bert, load):
    assert bert.embed([]).shape == bert.embed(np.empty((0, 5), int)).shape == (0, 64)
    assert bert.embed([]).dtype == np.float32
    assert bert.classify([]) == bert.classify([], top_k=1) == []
    assert load(base="roberta").rerank("a", []).shape == (0,)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "mpnet", "modernbert"])
def test_forward_and_logits_match_transformers(family, device):
    model, stored = wn.load(TINY / family, device, "float32"), load_file(TINY / family / "expected.safetensors")
    sequences = np.split(stored["ids"], stored["lengths"].cumsum()[:-1])
    states = [model.forward(ids) for ids in sequences]
    assert all(state.device == model.device and state.dtype == "float32" for state in states)
    assert_allclose(np.concatenate(states)[stored["rows"]], stored["hidden"], atol=1e-4)
    assert_allclose(model.logits(sequences), stored["logits"], atol=1e-4)


def test_forward_takes_a_text(bert):
    assert_array_equal(bert.forward("the cat").numpy(), bert.forward(IDS[0]).numpy())


@pytest.mark.parametrize(
    ("inputs", "index", "message"),
    [
        ([[1], [2, -1]], 1, "token id -1 at position 1"),
        ([[1], [2], [48]], 2, "token id 48 at position 0"),
        (np.array([[1, 2], [3, 2**32]]), 1, "token id 4294967296"),
        (np.array([[1, -2]], np.int8), 0, "token id -2"),
        ([[1], [2**80]], 1, "not a sequence of integer"),
        ([[1], [1] * 41], 1, "41 token ids but the limit is 40"),
        ([[1], []], 1, "no token ids"),
        ([[1], [1.0]], 1, "not a sequence of integer"),
        (np.ones((1, 2)), 0, "not a sequence of integer"),
        ([[1], "a"], 1, "all texts or all token ids"),
        ([[1], [[1], [1, 2]]], 1, "not a sequence of integer"),
        (["a", None], 1, "None, not a text"),
        (["a", float("nan")], 1, "nan, not a text"),
        (["a", b"b"], 1, "not a text"),
        ([None, "a"], 0, "None"),
        ([b"a"], 0, "b'a'"),
        ([bytearray(b"\n")], 0, "bytearray"),
        ([("a", "b")], 0, "not a text"),
        ([2, 5, 3, 0], 0, "ends in padding"),
        (np.array([[2, 5, 6, 3], [2, 3, 0, 0]]), 1, "ends in padding"),
    ],
)
def test_a_bad_input_is_named_and_the_next_call_works(bert, inputs, index, message):
    before = bert.embed("cat")
    with pytest.raises(wn.InputError, match=f"input {index} .*{message}") as caught:
        bert.embed(inputs)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == f"input {copy.index} {copy.reason}"
    assert_array_equal(bert.embed("cat"), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed(None), "NoneType"),
        (lambda model: model.embed(b"cat"), "bytes"),
        (lambda model: model.embed({"a", "b"}), "set"),
        (lambda model: model.embed("a", dimensions=0), "dimensions must be from 1 to 64"),
        (lambda model: model.embed("a", dimensions=65), "dimensions must be from 1 to 64"),
        (lambda model: model.embed("a", dimensions=2.0), "dimensions must be an integer"),
        (lambda model: model.embed("a", normalize="no"), "normalize"),
        (lambda model: model.embed("a", prompt=1), "prompt"),
        (lambda model: model.classify("a", progress="no"), "progress"),
        (lambda model: model.embed("a", max_length=41), "max_length"),
        (lambda model: model.embed("a", max_length=2), "max_length"),
        (lambda model: model.embed([1] * 9, max_length=8), "9 token ids"),
        (lambda model: model.classify("a", top_k=0), "top_k"),
        (lambda model: model.classify([("a", 1)]), "input 0"),
        (lambda model: model.rerank(["a"], ["b"]), "query"),
        (lambda model: model.rerank("a", ["b", 3]), "input 1"),
        (lambda model: model.forward(IDS), "one sequence"),
        (lambda model: model.forward([]), "no token ids"),
    ],
)
def test_a_bad_argument_is_named(bert_folder, call, message):
    with pytest.raises(wn.InputError, match=message):
        call(wn.load(bert_folder, "cpu"))


@pytest.mark.parametrize("options", [{"quantize": "int3"}, {"dtype": "int32"}, {"device": "tpu"}])
def test_a_bad_load_argument_is_named(bert_folder, options):
    ((name, value),) = options.items()
    with pytest.raises(wn.WarpNetError, match=f"{name}.'{value}'"):
        wn.load(bert_folder, **options)


def test_default_dtype(device):
    found = [wn.load(TINY / family, device).dtype for family in ("bert", "modernbert")]
    assert found == (["float32", "float32"] if device == "cpu" else ["float16", "bfloat16"])


def test_overflow_names_the_input_and_a_dtype(tmp_path, device):
    file = make_folder(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    # One token is nearly all in its first component, so its embedding's norm is near 8 there; others stay under 4.
    tensors["bert.embeddings.word_embeddings.weight"][47, 0] = 1000
    tensors["bert.embeddings.LayerNorm.weight"][0] = 10000
    save_file(tensors, file)
    model = wn.load(tmp_path, device, "float16")
    with pytest.raises(wn.NumericError, match=r"input 0 .*dtype='bfloat16'"):
        model.forward([47])
    with pytest.raises(wn.NumericError, match="input 0"):
        model.embed([[47, 2], [2]])
    assert np.isfinite(wn.load(tmp_path, device, "float32").embed([47])).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_neither_relu_nor_max_pooling_hides_a_nan(tmp_path, device, dtype):
    file = make_folder(tmp_path, "distilbert", [pooling("max")]) / "model.safetensors"
    tensors = load_file(file)
    tensors["distilbert.embeddings.word_embeddings.weight"][47, 0] = np.nan
    save_file(tensors, file)
    model = wn.load(tmp_path, device, dtype)
    for call in (model.embed, model.classify):
        with pytest.raises(wn.NumericError, match="input 1 "):
            call([[2, 3], [2, 47], [2, 4]])


def test_a_result_outlives_later_calls(bert):
    vector, hidden = bert.embed("cat"), bert.forward(IDS[0])
    kept = vector.copy(), hidden.numpy()
    bert.embed("sat"), bert.forward(IDS[1])
    assert_array_equal(vector, kept[0])
    assert_array_equal(hidden.numpy(), kept[1])


def test_threads_share_a_model_while_another_loads(bert, bert_folder, device):
    def work(seed):
        model = wn.load(bert_folder, device, "float32") if seed % 4 == 0 else bert
        ids = np.random.default_rng(seed).integers(48, size=(1 + seed * 5, 1 + seed))
        return ids, model.embed(ids)

    with ThreadPoolExecutor(8) as pool:
        for ids, vectors in list(pool.map(work, range(16))):
            assert_allclose(vectors, bert.embed(ids), atol=1e-5)


def test_pickles_as_its_recipe(bert_folder, device, monkeypatch):
    monkeypatch.chdir(bert_folder.parent)
    model = wn.load(bert_folder.name, device, "bfloat16")
    data = pickle.dumps(model)
    monkeypatch.undo()
    copy = pickle.loads(data)
    assert len(data) < 1000 and repr(copy) == repr(model) and copy.dtype == "bfloat16"
    assert_array_equal(copy.embed("cat"), model.embed("cat"))


@pytest.mark.parametrize(("base", "inputs"), [("bert", SHORT * 4000), ("vit", [pixels(9, 9, 3)] * 40)])
def test_is_freed_without_the_garbage_collector(load, device, base, inputs):
    gc.disable()
    try:
        model = load(device, base=base)
        model.classify(inputs[:1000] if device == "cpu" else inputs)
        parts = [weakref.ref(part) for part in (model, model._encoder, model._encoder._pipeline)]
        head = weakref.ref(model._encoder._pipeline._runner)
        del model
        assert not any(part() for part in [*parts, head])
    finally:
        gc.enable()


def test_a_first_vector_imports_nothing_heavy(bert_folder):
    script = (
        "import sys, warpnet; warpnet.load(sys.argv[1], 'cpu').embed('cat');"
        "print({'torch', 'transformers', 'huggingface_hub', 'cupy', 'PIL', 'tqdm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, bert_folder], cwd=TINY.parents[2]) == b"set()\n"


def test_a_child_forked_after_the_import_can_use_the_device(bert, bert_folder):
    script = """if True:
        import os, signal, sys, warpnet
        if not os.fork():
            signal.alarm(60)
            print(*warpnet.load(*sys.argv[1:], "float32").embed("cat"), flush=True)
            os._exit(0)
        os.wait()
    """
    printed = subprocess.check_output([sys.executable, "-c", script, bert_folder, bert.device], cwd=TINY.parents[2])
    assert_allclose(list(map(float, printed.split())), bert.embed("cat"), atol=1e-5)
