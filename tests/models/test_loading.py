"""The ways that real checkpoints differ, and the ways that they go wrong."""

import json
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpnet as wn
from tests.models import tiny

EXACT = 2e-5  # float32, as in test_families
QUERY = "bert.encoder.layer.0.attention.self.query.weight"


def renamed(*pairs):
    def rename(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    return lambda tensors: {rename(name): array for name, array in tensors.items()}


def adding(name, array):
    return lambda tensors: tensors | {name: array}


def without(part):
    return lambda tensors: {name: array for name, array in tensors.items() if part not in name}


VIT_IN_MEMORY = renamed(
    ("encoder.layer.", "layers."),
    *((f"attention.{old}", f"{old[0]}_proj") for old in ("query", "key", "value")),
    ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
)
OLD_MODERNBERT = ("layer_types", "rope_parameters")
SAME_MODEL = {
    "no bert prefix": ("bert", {"tensors": renamed(("bert.", ""))}),
    "model prefix": ("bert", {"tensors": renamed(("bert.", "model."))}),
    "no roberta prefix": ("roberta", {"tensors": renamed(("roberta.", ""))}),
    "no distilbert prefix": ("distilbert", {"tensors": renamed(("distilbert.", ""))}),
    "no model prefix": ("modernbert", {"tensors": renamed(("model.", ""))}),
    "gamma and beta": ("bert", {"tensors": renamed(("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"))}),
    "vit in-memory names": ("vit", {"tensors": VIT_IN_MEMORY}),
    "position_ids": ("bert", {"tensors": adding("bert.embeddings.position_ids", np.arange(40)[None])}),
    "inv_freq": ("modernbert", {"tensors": adding("model.layers.0.attn.rotary_emb.inv_freq", np.ones(16))}),
    "float64": ("bert", {"tensors": lambda tensors: {name: tensors[name].astype(np.float64) for name in tensors}}),
    "config misstates dtype": ("bert", {"config": {"dtype": "bfloat16", "torch_dtype": "float32"}}),
    "named head is absent": (
        "mpnet",
        {"config": {"architectures": ["MPNetForMaskedLM"]}, "tensors": without("classifier")},
    ),
    "no architectures": ("bert", {"drop": ["architectures", "hidden_act", "layer_norm_eps", "type_vocab_size"]}),
    "bert ignores its pad id": ("bert", {"config": {"pad_token_id": 5}}),
    "mpnet fixes its pad id": ("mpnet", {"config": {"pad_token_id": 0}}),
    "modernbert defaults": ("modernbert", {"drop": OLD_MODERNBERT, "config": {"position_embedding_type": "sans_pos"}}),
    "flat thetas": (
        "modernbert-biased",
        {"drop": OLD_MODERNBERT, "config": {"global_rope_theta": 500, "local_rope_theta": 20}},
    ),
    "nested settings win": ("modernbert", {"config": {"global_rope_theta": 5, "global_attn_every_n_layers": 1}}),
}


@pytest.mark.parametrize(("name", "changes"), SAME_MODEL.values(), ids=SAME_MODEL)
def test_other_spellings_load_the_same_model(name, changes, tmp_path):
    assert tiny.hidden_error(name, tiny.altered(name, tmp_path, **changes)) < EXACT


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("bert", {"model_type": "t5"}, "'model_type' is 't5'.*bert, camembert"),
        ("bert", {"hidden_act": "mish"}, "'hidden_act' is 'mish'"),
        ("bert", {"position_embedding_type": "relative_key"}, "'position_embedding_type' is 'relative_key'"),
        ("xlm-roberta", {"position_embedding_type": "rotary"}, "'position_embedding_type' is 'rotary'"),
        ("bert", {"is_decoder": True}, "'is_decoder'"),
        ("roberta", {"add_cross_attention": True}, "'add_cross_attention'"),
        ("modernbert", {"is_causal": True}, "'is_causal'"),
        ("bert", {"pruned_heads": {"0": [1]}}, "'pruned_heads'"),
        ("bert", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "takes only unquantised weights"),
        ("bert", {"hidden_size": 2048}, "1024 wide"),
        ("modernbert", {"rope_scaling": {"type": "linear", "factor": 2}}, "'rope_scaling'"),
        (
            "modernbert",
            {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}},
            "'rope_parameters.full_attention.rope_type' is 'yarn'",
        ),
        ("modernbert", {"classifier_pooling": "max"}, "'classifier_pooling' is 'max'"),
        ("vit", {"patch_size": [4, 16]}, "'patch_size'.*square"),
    ],
)
def test_unsupported_setting_is_refused_by_name(name, config, message, tmp_path):
    with pytest.raises(wn.UnsupportedError, match=f"config.json: .*{message}"):
        tiny.load(tiny.altered(name, tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("bert", {"model_type": None}, "'model_type' is missing"),
        ("bert", {"num_hidden_layers": 10**9}, "no tensor 'encoder.layer.2."),
        ("vit", {"num_hidden_layers": 10**9}, "no tensor 'encoder.layer.2."),
        ("modernbert", {"num_hidden_layers": 10**9, "layer_types": None}, "no tensor 'layers.2."),
        ("modernbert", {"num_hidden_layers": 10**9}, "'layer_types'"),
        ("modernbert", {"max_position_embeddings": 10**9}, "'max_position_embeddings'"),
        ("modernbert", {"rope_parameters": {"rope_theta": 5.0}}, "'rope_parameters'"),
        ("bert", {"num_hidden_layers": 1}, "holds tensor 'encoder.layer.1.*15 more"),
        ("bert", {"vocab_size": 10**12}, r"word_embeddings.weight' has shape \(48, 64\)"),
        ("bert", {"hidden_size": 128}, r"query.weight' has shape \(64, 64\), but config.json implies \(128, 128\)"),
        ("bert", {"num_attention_heads": 5}, "'num_attention_heads' is 5"),
        ("bert", {"layer_norm_eps": "small"}, "'layer_norm_eps' is 'small'"),
        ("bert", {"id2label": None, "num_labels": 10**9}, "'classifier.weight' has shape"),
        ("bert", {"id2label": {"0": "a", "1": "b", "7": "c"}}, "'id2label'"),
        ("roberta", {"pad_token_id": 39}, "'max_position_embeddings'"),
        ("vit", {"image_size": [10**4000] * 2}, "'image_size'"),
        ("vit", {"qkv_bias": False}, "holds tensor .*key.bias"),
        ("vit", {"image_size": 10**6}, "position_embeddings' has shape"),
        ("xlm-roberta", {"architectures": ["XLMRobertaForSequenceClassification"]}, "no tensor 'classifier.dense"),
    ],
)
def test_config_that_disagrees_is_refused_promptly(name, config, message, tmp_path):
    folder, start = tiny.altered(name, tmp_path, config=config), time.process_time()
    with pytest.raises(wn.CheckpointError, match=f"{name}.*{message}"):
        tiny.load(folder)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without("1.output.LayerNorm.bias"), "no tensor 'encoder.layer.1.output.LayerNorm.bias'"),
        (adding("linear.weight", np.ones((8, 64), np.float32)), "holds tensor 'linear.weight'"),
        (adding("classifier.0.weight", np.ones((8, 64), np.float32)), "holds tensor 'classifier.0.weight'"),
        (adding(QUERY.removeprefix("bert."), np.ones((64, 64), np.float32)), "under two names"),
        (adding(QUERY, np.ones((64, 64), np.int8)), "query.weight' is int8"),
    ],
)
def test_missing_or_unexplained_tensor_is_refused(tensors, message, tmp_path):
    with pytest.raises(wn.WarpNetError, match=f"model.safetensors.*{message}"):
        tiny.load(tiny.altered("bert", tmp_path, tensors=tensors))


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [QUERY, "bert.encoder.layer.0.output.dense.weight"])
def test_weight_beyond_float16_is_refused_only_there(name, stored, tmp_path):
    folder = tiny.altered("bert", tmp_path, tensors=adding(name, np.full((64, 64), 1e5).astype(stored)))
    assert tiny.load(folder, dtype="bfloat16").hidden_size == 64
    with pytest.raises(wn.UnsupportedError, match="too large for float16"):
        tiny.load(folder, dtype="float16")


def test_labels(tmp_path):
    assert tiny.load("bert").head.labels == ("red", "green", "blue")
    assert tiny.load("distilbert").head.labels == ("LABEL_0", "LABEL_1")
    repeated = tiny.altered("vit", tmp_path, config={"id2label": {"2": "crane", "0": "crane", "1": "owl"}})
    assert tiny.load(repeated).head.labels == ("crane", "owl", "crane")


def test_token_classifier_is_not_taken_for_a_sequence_classifier(tmp_path):
    config = {"architectures": ["ModernBertForTokenClassification"]}
    assert tiny.load(tiny.altered("modernbert", tmp_path, config=config)).head is None


JSON_VALUES = st.sampled_from(
    [
        None,
        True,
        False,
        -1,
        0,
        1,
        2,
        3,
        64,
        0.5,
        1e300,
        10**9,
        10**400,
        float("nan"),
        "",
        "relu",
        [],
        [0],
        [[]],
        {},
        {"0": []},
    ]
)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("names", [tiny.NAMES, tiny.DECODERS], ids=["encoders", "decoders"])
@settings(max_examples=200)
@given(data=st.data())
def test_any_config_value_loads_or_is_refused(names, data, tmp_path_factory):
    name = data.draw(st.sampled_from(names))
    config = json.loads((tiny.FOLDER / name / "config.json").read_text())
    section = data.draw(st.sampled_from([config, config.get("rope_parameters", config)]))
    section.update(data.draw(st.dictionaries(st.sampled_from(sorted(section)), JSON_VALUES, min_size=1, max_size=2)))
    folder = tiny.altered(name, tmp_path_factory.getbasetemp() / "mutated", config=config)
    try:
        network = tiny.load(folder)
    except wn.WarpNetError as error:
        assert str(folder) in str(error)
    else:
        inputs = tiny.expected(name) if name in tiny.IMAGE_NAMES else {"ids": np.array([5]), "lengths": [1]}
        assert np.isfinite(tiny.run(network, inputs)[0]).all()
