"""Folders load as sentence-transformers and transformers load them, or are refused by name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import warpnet as wn
from tests.tasks import folders
from tests.tasks.folders import NORMALIZE, PAIRS, SAVED, SETTINGS, TEXTS, dense, make_folder, pooling

pytestmark = pytest.mark.filterwarnings("ignore::warpnet.TruncationWarning")

CLOSE = {"rtol": 1e-4, "atol": 2e-5}  # float32 sums in another order, on values of a few units


@pytest.mark.parametrize("name", folders.EMBEDDERS)
def test_embed_matches_sentence_transformers(load, answers, device, name):
    model = load(device, **folders.EMBEDDERS[name])
    vectors = model.embed(TEXTS)
    assert vectors.dtype == np.float32 and vectors.shape[1] == model.dimension
    assert_allclose(vectors, answers[f"embed/{name}"], **CLOSE)


@pytest.mark.parametrize(("dtype", "least"), [("float16", 0.9999), ("bfloat16", 0.995)])  # 11 and 8 bits
@pytest.mark.parametrize("name", ["dense chain", "token steps", "prompt not pooled"])
def test_modules_follow_a_16_bit_encoder(load, answers, device, name, dtype, least):
    vectors, expected = load(device, dtype, **folders.EMBEDDERS[name]).embed(TEXTS), answers[f"embed/{name}"]
    cosines = np.vecdot(vectors, expected) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(expected, axis=1)
    assert vectors.dtype == np.float32 and cosines.min() > least


@pytest.mark.parametrize("name", folders.RERANKERS)
def test_rerank_matches_cross_encoder(load, answers, device, name):
    model = load(device, **folders.RERANKERS[name])
    scores = np.concatenate([model.rerank(query, [document]) for query, document in PAIRS])
    assert scores.dtype == np.float32 and scores.shape == answers[f"rerank/{name}"].shape
    assert_allclose(scores, answers[f"rerank/{name}"], **CLOSE)


@pytest.mark.parametrize("name", folders.CLASSIFIERS)
def test_classify_matches_the_pipeline(load, answers, device, name):
    model = load(device, **folders.CLASSIFIERS[name])
    results = model.classify(TEXTS + [pair for pair in PAIRS if pair[1]])
    assert_allclose([[row[label] for label in model.labels] for row in results], answers[f"classify/{name}"], **CLOSE)
    assert all(list(row.values()) == sorted(row.values(), reverse=True) for row in results)


@pytest.mark.parametrize("body", ["{{ m.content if m.role == 'user' }}", "{{ raise_exception('unknown role') }}"])
def test_a_template_that_cannot_carry_a_pair_is_refused(load, body):
    template = "{% for m in messages %}" + body + "{% endfor %}."
    model = load(base="decoders/qwen3-classifier", files={folders.TOKENIZER: {"chat_template": template}})
    with pytest.raises(wn.UnsupportedError, match=r"chat template .* cannot carry a 'query' and a 'document'"):
        model.rerank("a", ["b"])
    assert model.logits(("a", "b")).shape == (len(model.labels),)


def test_raw_scores_are_logits(load):
    model = load(base="roberta")
    assert_allclose(1 / (1 + np.exp(-model.rerank("cat", TEXTS, raw=True))), model.rerank("cat", TEXTS), rtol=1e-6)


def test_large_logits_do_not_tie_in_float16(tmp_path, device):
    make_folder(tmp_path, **folders.RERANKERS["scores from modules"])
    scores = []
    for logit in (9, 10):
        tensors = {"linear.weight": np.zeros((1, 64), np.float32), "linear.bias": np.float32([logit])}
        save_file(tensors, tmp_path / "2_Dense" / "model.safetensors")
        scores += wn.load(tmp_path, device, "float16").rerank("a", ["b"]).tolist()
    assert scores == pytest.approx([0.9998766, 0.9999546], abs=2e-7)


def test_a_zero_vector_stays_zero(tmp_path, device):
    make_folder(tmp_path, modules=[pooling(), dense(64, 8, bias=False), NORMALIZE])
    save_file({"linear.weight": np.zeros((8, 64), np.float32)}, tmp_path / "2_Dense" / "model.safetensors")
    model = wn.load(tmp_path, device)
    assert not model.embed("cat").any() and not model.embed("cat", dimensions=4, normalize=True).any()


def test_normalize_and_dimensions(load, answers):
    plain, unit, raw = load(), load(**folders.EMBEDDERS["truncate_dim"]), answers["embed/plain"]
    scaled = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    cut = raw[:, :5] / np.linalg.norm(raw[:, :5], axis=1, keepdims=True)
    assert_allclose(plain.embed(TEXTS, normalize=True), scaled, **CLOSE)
    assert_allclose(unit.embed(TEXTS, normalize=False, dimensions=64), raw, **CLOSE)
    assert_allclose(unit.embed(TEXTS, dimensions=5), scaled[:, :5], **CLOSE)
    assert_allclose(unit.embed(TEXTS, dimensions=5, normalize=True), cut, **CLOSE)
    assert unit.embed([]).shape == (0, 10)


def test_prompt_beats_name_beats_default(load):
    model, plain = load(**folders.EMBEDDERS["prompt"]), load()
    for options, text in [
        ({}, "query: cat"),
        ({"prompt_name": "passage"}, "passage: cat"),
        ({"prompt_name": "passage", "prompt": "the "}, "the cat"),
        ({"prompt": ""}, "cat"),
        ({"prompt_name": "document"}, "cat"),
    ]:
        assert_allclose(model.embed("cat", **options), plain.embed(text), **CLOSE)
    assert_allclose(model.embed([2, 6, 3]), plain.embed([2, 6, 3]), **CLOSE)
    with pytest.raises(wn.InputError, match=r"'title'.*query, document, passage"):
        model.embed("cat", prompt_name="title")
    with pytest.raises(wn.InputError, match="prompt applies to texts"):
        model.embed([2, 6, 3], prompt="the ")


def test_the_transformer_may_have_its_own_folder(tmp_path, answers):
    make_folder(tmp_path / "0_Transformer", files={SETTINGS: {"max_seq_length": 7}})
    (tmp_path / "modules.json").write_text(f'[{{"path": "0_Transformer", "type": "{folders.OLD}Transformer"}}]')
    assert_allclose(wn.load(tmp_path, "cpu").embed(TEXTS), answers["embed/short limit"], **CLOSE)


def test_the_limit_never_passes_the_position_table(load):
    assert load(base="roberta", modules=[pooling()], files={SETTINGS: {"max_seq_length": 40}}).max_length == 38
    assert load(files={folders.TOKENIZER: {"model_max_length": 10**30}}).max_length == 40


def test_a_repeated_label_keeps_both_classes(load):
    model = load(files={"config.json": {"id2label": {"0": "crane", "1": "cat", "2": "crane"}}})
    assert model.labels == ("crane", "cat", "crane (2)")
    assert sum(model.classify("cat").values()) == pytest.approx(1)


def with_settings(**values):
    return {"modules": [pooling()], "files": {SETTINGS: values}}


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        ({"modules": [("Router", None)]}, "Router"),
        ({"modules": [("LogitScore", None)]}, "LogitScore"),
        ({"modules": [("custom.Pooling", None)]}, "custom.Pooling"),
        ({"modules": [pooling(), pooling()]}, "one Pooling"),
        ({"modules": [pooling("median")]}, "median"),
        ({"modules": [("Pooling", None)]}, "1_Pooling"),
        ({"modules": [pooling(embedding_dimension=32)]}, "embedding_dimension"),
        ({"modules": [pooling(), dense(32, 8)]}, "in_features"),
        ({"modules": [pooling(), dense(64, 8, activation_function="torch.nn.PReLU")]}, "PReLU"),
        ({"modules": [pooling(), dense(64, 8, activation_function="mine.Tanh")]}, "mine.Tanh"),
        ({"modules": [pooling(), dense(64, 8, module_output_name="other")]}, "module_output_name"),
        ({"modules": [dense(64, 8), pooling()]}, "module_input_name"),
        (with_settings(modality_config={"text": {}, "audio": {}}), "audio"),
        (with_settings(modality_config={"text": {}}, module_output_name="sentence_embedding"), "module_output_name"),
        (with_settings(modality_config={"text": {"method_output_name": "pooler_output"}}), "pooler_output"),
        (with_settings(processing_kwargs={"text": {"max_length": 4}}), "processing_kwargs"),
        (with_settings(transformer_task="fill-mask"), "fill-mask"),
        (with_settings(config_args={"num_hidden_layers": 1}), "num_hidden_layers"),
        (with_settings(max_seq_length="long"), "max_seq_length"),
        ({"files": {SAVED: {"model_type": "SparseEncoder"}}}, "SparseEncoder"),
        ({"files": {SAVED: {"default_prompt_name": "title"}}}, "default_prompt_name"),
        ({"files": {"config.json": {"model_type": "t5", "architectures": ["T5EncoderModel"]}}}, "t5"),
    ],
)
def test_refused_by_name(load, recipe, named):
    with pytest.raises(wn.WarpNetError, match=named):
        load(**recipe)


def test_pickled_dense_weights_are_refused_by_name(tmp_path):
    module = make_folder(tmp_path, modules=[pooling(), dense(64, 8)]) / "2_Dense"
    (module / "model.safetensors").rename(module / "pytorch_model.bin")
    with pytest.raises(wn.UnsupportedError, match=r"2_Dense has pytorch_model\.bin.*save it again"):
        wn.load(tmp_path, "cpu")


def test_a_task_that_the_model_lacks_is_refused(load):
    with pytest.raises(wn.UnsupportedError, match="no classification head"):
        load(base="bert-awkward").rerank("a", ["b"])
    with pytest.raises(wn.UnsupportedError, match="use rerank"):
        load(**folders.RERANKERS["scores from modules"]).embed("a")
    with pytest.raises(wn.UnsupportedError, match=r"mine\.Sigmoid"):
        load(files={SAVED: {"activation_fn": "mine.Sigmoid"}}).rerank("a", ["b"])
