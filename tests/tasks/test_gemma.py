"""What is particular to Gemma: its settings, its multimodal checkpoints, and a cache that is mostly windows."""

import json

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.tasks import folders
from warpnet.core.operands import Heads
from warpnet.core.paging import KVState
from warpnet.engine.cache import CacheLayout

IDS = [index * 7 % 48 for index in range(150)]
GREEDY = {"temperature": 0, "ignore_eos": True}


def with_text_settings(name, folder, drop=(), **settings):
    folder = tiny.altered(f"decoders/{name}", folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= settings
    for key in drop:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits(folder):
    return wn.load(folder, "cpu").forward(IDS).numpy()


OLDER_ROTARY = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500, "rope_local_base_freq": 30}


@pytest.mark.parametrize(
    ("name", "drop", "settings"),
    [
        ("gemma2", ["layer_types", "rope_parameters", "hidden_activation"], {"hidden_act": "relu"}),
        ("gemma3", ["layer_types", "rope_parameters"], {"sliding_window_pattern": 2}),
        ("gemma3-multimodal", ["rope_parameters"], OLDER_ROTARY),
        ("gemma4", ["per_layer_config", "rope_parameters"], {}),
        (
            "gemma4-unified",
            ["per_layer_config", "layer_types"],
            {"global_head_dim": 20, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_settings_as_the_released_models_state_them(name, drop, settings, tmp_path):
    found = logits(with_text_settings(name, tmp_path, drop, **settings))
    np.testing.assert_array_equal(found, logits(tiny.FOLDER / "decoders" / name))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "attn_logit_softcapping", -1),
        ("gemma3", "rope_parameters", {"rope_type": "default"}),
        ("gemma3-multimodal", "per_layer_config", {"0": {"head_dim": 8}}),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 47),
        ("gemma4", "per_layer_config", {"1": {"sliding_window": 8}}),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 1024}}),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 512}}),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises((wn.UnsupportedError, wn.CheckpointError), match=key):
        wn.load(with_text_settings(name, tmp_path, **{key: value}), "cpu")


def test_a_multimodal_classifier_skips_the_padding_of_its_text_model(tmp_path):
    config = {"architectures": ["Gemma3ForSequenceClassification"], "pad_token_id": 5}
    head = {"score.weight": np.eye(2, 18, dtype=np.float16)}
    model = wn.load(tiny.altered("decoders/gemma3-multimodal", tmp_path, config=config, tensors=head.__or__), "cpu")
    plain, padded, longer = model.logits([[7, 8], [7, 8, 1], [7, 8, 5]])
    assert np.allclose(padded, plain, atol=1e-6) and not np.allclose(longer, plain, atol=1e-2)


@pytest.mark.parametrize(
    "name", ["gemma3-multimodal", "gemma4-experts", "gemma4-unified", "mistral3-multimodal", "qwen3.5-multimodal"]
)
def test_a_multimodal_checkpoint_refuses_images(name, tmp_path):
    files = {folders.TOKENIZER: {"chat_template": folders.TEMPLATE}}
    model = wn.load(folders.make_folder(tmp_path, f"decoders/{name}", files=files), "cpu")
    assert model.generate([{"role": "user", "content": "the cat"}], max_new_tokens=2).token_ids
    with pytest.raises(wn.WarpNetError, match="image"):
        model.generate([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@pytest.mark.parametrize("cache_dtype", [None, "fp8"])
def test_batched_speculated_and_continued_replies_are_the_plain_ones(name, cache_dtype, device):
    folder, prompts = tiny.FOLDER / "decoders" / name, [IDS[:140], IDS[3:9], IDS[5:75]]
    plain, guessing = (
        wn.load(folder, device, "float32", cache_dtype=cache_dtype, speculate=s) for s in (None, "ngram")
    )
    alone = [plain.generate(prompt, max_new_tokens=12, **GREEDY) for prompt in prompts]
    assert guessing.generate_batch(prompts, max_new_tokens=12, **GREEDY) == alone
    plain.generate(prompts[0], max_new_tokens=1)
    again = plain.generate(prompts[0] + alone[0].token_ids[:4], max_new_tokens=8, **GREEDY)
    assert (again.reused_tokens, again.token_ids) == (128, alone[0].token_ids[4:])


def test_a_chunk_adds_little_to_what_the_windows_need():
    def chunk(*windows):
        return CacheLayout([KVState(Heads(16, 8, 256), "bfloat16", window) for window in windows]).chunk_tokens(8192)

    assert (chunk(*[1024] * 5, None), chunk(128, None), chunk(None), chunk(4096)) == (1024, 4096, 8192, 8192)
