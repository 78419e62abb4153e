"""The settings that are particular to SmolLM3, Granite, Ministral 3, Qwen3.5, Nomic BERT and GTE."""

import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.cached import Stepper
from tests.models.test_families import TOLERANCE
from tests.tasks import folders
from warpnet.core import ops
from warpnet.engine.step import StepShape

SMOLLM3, GRANITE, MULTIMODAL = "decoders/smollm3", "decoders/granite-4", "decoders/mistral3-multimodal"
QWEN = "decoders/qwen3.5"
# Theta 50 and a linear factor of 1.5, for heads 26 wide, as GTE's own code would state them.
NEW = {"model_type": "new", "rope_theta": 50 / 1.5**13, "rope_scaling": {"type": "ntk", "factor": 1.5**13}}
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
        ("gte-awkward", NEW, ("rope_parameters",)),
        (QWEN, {"full_attention_interval": 2}, ("layer_types", "rope_parameters", "partial_rotary_factor")),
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
        ("gte", {"rope_scaling": {"type": "linear", "factor": 2}, "model_type": "new"}),
        (QWEN, {"linear_key_head_dim": 256}),
        (QWEN, {"linear_conv_kernel_dim": 5}),
        (QWEN, {"linear_num_key_heads": 3}),
        (QWEN, {"layer_types": ["linear_attention", "sliding_attention"]}),
        (QWEN, {"hidden_act": "gelu"}),
        (QWEN, {"is_causal": False}),
        (QWEN, {"attn_output_gate": False}),
    ],
)
def test_refused_by_name(name, config, tmp_path):
    with pytest.raises(wn.WarpNetError, match=next(iter(config))):
        tiny.load(tiny.altered(name, tmp_path, config=config))


def test_ministral_scales_its_queries_only_in_a_pass_long_enough():
    network = tiny.load("decoders/ministral3-windowed")
    program = Stepper(network, [[0]]).program
    steps = (program.record(StepShape(1, pages))[0].nodes for pages in (4, 5))
    assert [sum(isinstance(op, ops.Map) for op, _ in nodes) for nodes in steps] == [0, 2]
    assert network.max_tokens == 1024


@pytest.mark.parametrize("name", [MULTIMODAL, f"{QWEN}-multimodal"])
def test_a_multimodal_checkpoint_chats_and_refuses_images(name, tmp_path):
    folders.make_folder(tmp_path, name, files={folders.TOKENIZER: {"chat_template": folders.TEMPLATE}})
    model, text = wn.load(tmp_path, "cpu"), {"type": "text", "text": "cat"}
    assert len(model.generate([{"role": "user", "content": [text]}], max_new_tokens=2, ignore_eos=True).token_ids) == 2
    with pytest.raises(wn.InputError, match="images and other media are not supported"):
        model.generate([{"role": "user", "content": [text, {"type": "image", "path": "cat.png"}]}])
