"""The settings that are particular to SmolLM3, Granite, Ministral 3, Nomic BERT and GTE."""

import json

import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.test_families import TOLERANCE
from tests.tasks import folders

SMOLLM3, GRANITE, MULTIMODAL = "decoders/smollm3", "decoders/granite-4", "decoders/mistral3-multimodal"
# What the authors' own code reads, for the shape of the tiny checkpoint.
NOMIC = {"n_embd": 64, "n_head": 2, "n_positions": 8192, "activation_function": "swiglu", "rotary_emb_base": 1000}


@pytest.mark.parametrize(
    ("name", "config", "drop"),
    [
        (SMOLLM3, {}, ("no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings")),
        (SMOLLM3, {"no_rope_layer_interval": 1}, ()),
        (GRANITE, {"layer_types": ["attention"] * 2}, ()),
        ("nomic-bert", NOMIC | {"prenorm": False, "rotary_scaling_factor": 2}, ("rope_parameters", "hidden_act")),
        ("gte", {"position_embedding_type": "rope", "logn_attention_scale": False}, ("rope_parameters",)),
    ],
)
def test_other_spellings_give_the_same(name, config, drop, tmp_path):
    assert tiny.hidden_error(name, tiny.altered(name, tmp_path, config=config, drop=drop)) < TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (SMOLLM3, {"no_rope_layers": [1]}),
        (GRANITE, {"num_local_experts": 4}),
        (GRANITE, {"layer_types": ["mamba", "attention"]}),
        (GRANITE, {"position_embedding_type": "nope"}),
        (GRANITE, {"residual_multiplier": 0}),
        (GRANITE, {"embedding_multiplier": 1e30}),
        (MULTIMODAL, {"text_config": {"model_type": "mistral4"}}),
        ("nomic-bert", {"prenorm": True}),
        ("nomic-bert", {"rotary_emb_base": 10_000}),
        ("nomic-bert", {"rotary_emb_interleaved": True}),
        ("nomic-bert", {"moe_every_n_layers": 2}),
        ("nomic-bert", {"rotary_scaling_factor": 2, "max_trained_positions": 20}),
        ("gte", {"logn_attention_scale": True}),
        ("gte", {"position_embedding_type": "absolute"}),
        ("gte", {"model_type": "new"}),
    ],
)
def test_refused_by_name(name, config, tmp_path):
    with pytest.raises(wn.WarpNetError, match=next(iter(config))):
        tiny.load(tiny.altered(name, tmp_path, config=config))


def test_ministral_ends_its_context_before_its_queries_would_grow(tmp_path):
    name = "decoders/ministral3-windowed"
    model = wn.load(tiny.FOLDER / name, "cpu")
    assert model.context_length == 256
    with pytest.raises(wn.InputError, match="256"):
        model.forward([1] * 257)
    rope = json.loads((tiny.FOLDER / name / "config.json").read_text())["rope_parameters"] | {"llama_4_scaling_beta": 0}
    assert tiny.load(tiny.altered(name, tmp_path, config={"rope_parameters": rope})).max_tokens == 1024


def test_a_multimodal_checkpoint_chats_and_refuses_images(tmp_path):
    folders.make_folder(tmp_path, MULTIMODAL, files={folders.TOKENIZER: {"chat_template": folders.TEMPLATE}})
    model, text = wn.load(tmp_path, "cpu"), {"type": "text", "text": "cat"}
    assert len(model.generate([{"role": "user", "content": [text]}], max_new_tokens=2, ignore_eos=True).token_ids) == 2
    with pytest.raises(wn.InputError, match="images and other media are not supported"):
        model.generate([{"role": "user", "content": [text, {"type": "image", "path": "cat.png"}]}])
