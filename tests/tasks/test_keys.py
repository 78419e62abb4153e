"""Every key of a settings file is applied, harmless, refused or warned of."""

import inspect

import numpy as np
import pytest

import warpnet as wn
from tests.tasks.folders import SAVED, SETTINGS, TOKENIZER, VIT, dense, make_folder, pooling
from warpnet.tasks import layout
from warpnet.tasks.generate.options import GENERATION_KEYS
from warpnet.tasks.media.pixels import IMAGE_KEYS
from warpnet.tasks.text.tokenizer_classes import CLASSES
from warpnet.tasks.text.vocabulary import TOKENIZER_KEYS

pytestmark = pytest.mark.filterwarnings("error::warpnet.WarpNetWarning")

CONFIG, GENERATION, IMAGES = "config.json", "generation_config.json", "preprocessor_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture
def load_with(load):
    def with_values(file, values):
        if file == IMAGES:
            return load(base="vit", files={file: VIT | values})
        if file == GENERATION:
            return load(base="decoders/llama", files={file: values})
        return load(modules=[pooling(), dense(64, 8)], files={file: values})

    return with_values


@pytest.mark.parametrize("file", [TOKENIZER, GENERATION, IMAGES, SAVED, SETTINGS, POOLING, DENSE])
def test_an_unknown_key_is_named(load_with, file):
    load_with(file, {"unset": None, "_private": 1})
    with pytest.warns(wn.WarpNetWarning, match=f"{file} sets 'novelty', which WarpNet does not know"):
        load_with(file, {"novelty": False})


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (CONFIG, "transformers_weights", "other.safetensors"),
        (CONFIG, "configuration_files", ["config.4.0.0.json"]),
        (CONFIG, "per_layer_config", {"0": {"hidden_act": "relu"}}),
        (TOKENIZER, "fast_tokenizer_files", ["tokenizer.4.0.0.json"]),
        (TOKENIZER, "sanitize_control_tokens", True),
        (SETTINGS, "query_length", 8),
        (IMAGES, "pad_size", {"height": 40, "width": 40}),
        (IMAGES, "image_processor_type", "ViTHybridImageProcessor"),
    ],
)
def test_a_refused_key_is_named(load_with, file, key, value):
    with pytest.raises(wn.UnsupportedError, match=f"{file}: '{key}'"):
        load_with(file, {key: value})


@pytest.mark.parametrize(
    ("base", "alias", "own"),
    [
        ("distilbert", {"num_attention_heads": 4}, {"n_heads": 4}),
        ("modernbert", {"sliding_window": 2}, {"local_attention": 4}),
    ],
)
def test_another_name_for_a_setting_overrides_it(load, base, alias, own):
    found, expected, unchanged = (
        load(base=base, files={CONFIG: values}).embed(list(range(2, 20))) for values in (alias, own, {})
    )
    assert np.array_equal(found, expected)
    assert not np.allclose(found, unchanged, atol=1e-4)


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
@pytest.mark.parametrize("base", ["decoders/llama", "decoders/gpt2"])
def test_a_window_that_only_the_cache_of_transformers_has_is_named(load, base, key):
    load(base=base, files={CONFIG: {key: 100_000}})
    with pytest.warns(wn.WarpNetWarning, match=f"sets '{key}'"):
        load(base=base, files={CONFIG: {key: 3}})


def test_an_option_among_the_special_tokens_is_named(load):
    with pytest.warns(wn.WarpNetWarning, match=r"special_tokens_map\.json sets 'do_lower_case'"):
        load(files={"special_tokens_map.json": {"unk_token": "[UNK]", "do_lower_case": False}})


def test_saved_settings_without_modules_are_named(load):
    with pytest.warns(wn.WarpNetWarning, match="sets truncate_dim, which WarpNet applies"):
        assert load(files={SAVED: {"truncate_dim": 10}}).dimension == 10


@pytest.mark.parametrize("file", [CONFIG, TOKENIZER, IMAGES])
def test_custom_code_is_warned_of(load_with, file):
    with pytest.warns(wn.WarpNetWarning, match=rf"{file}: 'auto_map' .*own\.Thing"):
        load_with(file, {"auto_map": {"AutoModel": "owner/code--own.Thing"}})


def test_code_that_transformers_adopted_is_not(load):
    own = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert load(base="decoders/phi3", files={CONFIG: {"auto_map": own}}).can_generate


def test_an_adapter_in_a_subfolder_is_refused(tmp_path):
    module = "0_Transformer"
    make_folder(tmp_path / module, files={"adapter_config.json": {"peft_type": "LORA"}})
    (tmp_path / "modules.json").write_text(f'[{{"path": "{module}", "type": "sentence_transformers.Transformer"}}]')
    with pytest.raises(wn.UnsupportedError, match="merge_and_unload"):
        wn.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    "values",
    [{"top_h": 0.4}, {"forced_bos_token_id": 0}, {"watermarking_config": {"bias": 2}}, {"token_healing": True}],
    ids=str,
)
def test_an_unapplied_generation_setting_is_named(load_with, values):
    with pytest.warns(wn.WarpNetWarning, match=f"sets {next(iter(values))}, which WarpNet does not apply"):
        load_with(GENERATION, values)


def test_generation_settings_that_are_off(load_with):
    off = {"top_k": -1, "top_p": 0, "penalty_alpha": 0, "suppress_tokens": [], "token_healing": False, "num_beams": 1}
    off |= {"min_p": -1, "repetition_penalty": 0, "max_new_tokens": -1}
    replies = [
        load_with(GENERATION, {"do_sample": True, **values}).generate([1, 2], max_new_tokens=8, seed=1)
        for values in (off, {})
    ]
    assert replies[0] == replies[1]


def test_the_tables_hold_every_key_that_the_libraries_read():
    """Run it with a new release of either library to see what that has added."""
    transformers = pytest.importorskip("transformers")
    modules = pytest.importorskip("sentence_transformers.models")

    def arguments(kind):
        return set(inspect.signature(kind.__init__).parameters) - {"self", "args", "kwargs"}

    def unknown(table, keys):
        return {key for key in keys if key not in {*table.applied, *table.harmless, *table.refused} and key[0] != "_"}

    assert not unknown(GENERATION_KEYS, transformers.GenerationConfig().to_dict())
    assert not unknown(IMAGE_KEYS, transformers.processing_utils.ImagesKwargs.__annotations__)
    assert not unknown(layout.TRANSFORMER_KEYS, arguments(modules.Transformer) - {"model_name_or_path"})
    for name in ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"):
        assert not unknown(layout.MODULE_KEYS[name], arguments(getattr(modules, name)))
    for name in CLASSES:
        if kind := getattr(transformers, f"{name}Tokenizer", None):
            keys = {key for key in arguments(kind) - {"vocab", "merges"} if not key.endswith("_token")}
            assert not unknown(TOKENIZER_KEYS, keys), name
