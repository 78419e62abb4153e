"""Decoder checkpoints in their other spellings, settings that are refused, and the memory that loading takes."""

import json
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import warpnet as wn
from tests.models import tiny
from tests.models.cached import sequences_of, uncached_logits
from tests.models.test_families import TOLERANCE
from tests.models.test_loading import adding, renamed, without
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.numpy import CpuBackend
from warpnet.checkpoint import Checkpoint
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import rotary_rows
from warpnet.tasks.loading import default_dtype, load_network

WORDS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"


def config_of(name):
    return json.loads((tiny.FOLDER / "decoders" / name / "config.json").read_text())


def altered(name, tmp_path, **changes):
    return tiny.altered(f"decoders/{name}", tmp_path, **changes)


def old_layout(name, key="rope_type", kind=None, drop=()):
    """The changes that put the rotary settings as transformers 4 saved them."""
    scaling = config_of(name)["rope_parameters"]
    config = {outer: scaling.pop(outer) for outer in ("rope_theta", "partial_rotary_factor") if outer in scaling}
    stored = scaling.pop("rope_type")
    scaling = {inner: value for inner, value in scaling.items() if inner not in drop} | {key: kind or stored}
    return name, {
        "config": config | {"rope_scaling": scaling if stored != "default" else None},
        "drop": ["rope_parameters"],
    }


def rope(name, **changes):
    return {"rope_parameters": config_of(name)["rope_parameters"] | changes}


def gpt2_masks(tensors):
    mask = np.tril(np.ones((1, 1, 200, 200), bool))
    return tensors | {"transformer.h.0.attn.bias": mask, "transformer.h.1.attn.masked_bias": np.array(-1e4)}


SAME_MODEL = {
    "old unscaled layout": old_layout("qwen3"),
    "old llama3": old_layout("llama-3"),
    "old linear": old_layout("llama-awkward", "type"),
    "old yarn": old_layout("qwen2-yarn", "type"),
    "old longrope": old_layout("phi3-longrope", "type", drop=[ORIGINAL]),
    "phi's su": old_layout("phi3-longrope", "type", "su"),
    "phi's yarn": old_layout("phi3-longrope", "type", "yarn"),
    "the outer original context wins": ("phi3-longrope", {"config": rope("phi3-longrope", **{ORIGINAL: 100})}),
    "the inner theta wins": ("qwen3", {"config": {"rope_theta": 5.0}}),
    "yarn's implied factor": ("qwen2-yarn", {"config": rope("qwen2-yarn", factor=None)}),
    "yarn extends the context": ("qwen2-yarn", {"config": {"max_position_embeddings": 64}}),
    "llama's defaults": ("llama", {"drop": ["rope_parameters", "head_dim", "rms_norm_eps", "hidden_act", "mlp_bias"]}),
    "llama has no window": ("llama", {"config": {"sliding_window": 4}}),
    **{
        f"{name} is untied by default": (name, {"drop": ["tie_word_embeddings"]})
        for name in ("llama-awkward", "mistral", "qwen2", "phi3")
    },
    "null key heads": ("phi3", {"config": {"num_key_value_heads": None}}),
    "qwen3's heads are 128 wide": ("qwen3", {"drop": ["head_dim"]}),
    "qwen's window is off": ("qwen2", {"config": {"sliding_window": 4, "max_window_layers": 0, "layer_types": None}}),
    "qwen's later layers slide": ("qwen2-yarn", {"drop": ["layer_types"]}),
    "layer types win": ("qwen2-yarn", {"config": {"max_window_layers": 0}}),
    "gpt2's defaults": ("gpt2", {"drop": ["tie_word_embeddings", "activation_function", "architectures"]}),
    "gpt2's common names": (
        "gpt2",
        {"config": {"num_hidden_layers": 2, "hidden_size": 64}, "drop": ["n_layer", "n_embd"]},
    ),
    "no transformer prefix": ("gpt2", {"tensors": renamed(("transformer.", ""))}),
    "no model prefix": ("mistral", {"tensors": renamed(("model.", ""))}),
    "stored masks": ("gpt2", {"tensors": gpt2_masks}),
    "inv_freq": ("llama", {"tensors": adding("model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(32))}),
    "only the head": ("llama", {"tensors": renamed((WORDS, HEAD))}),
    "both tied tensors": ("llama", {"tensors": lambda tensors: tensors | {HEAD: tensors[WORDS].copy()}}),
    "tied in two dtypes": ("llama", {"tensors": lambda tensors: tensors | {HEAD: tensors[WORDS].astype(np.float32)}}),
}


@pytest.mark.parametrize(("name", "changes"), SAME_MODEL.values(), ids=SAME_MODEL)
def test_other_spellings_load_the_same_model(name, changes, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        network = tiny.load(altered(name, tmp_path, **changes))
    stored, original = tiny.expected(f"decoders/{name}"), config_of(name)
    logits = np.concatenate(uncached_logits(network, sequences_of(stored)))
    assert_allclose(logits[stored["rows"]], stored["token_logits"], atol=TOLERANCE["float32"], rtol=0)
    assert (network.lm_head.weight is network.embedding.tokens) == original["tie_word_embeddings"]
    assert network.max_tokens == original.get("n_positions", 256)


def test_tied_tensors_that_differ_are_both_kept_with_a_warning(tmp_path):
    folder = altered("llama", tmp_path, tensors=lambda tensors: tensors | {HEAD: -tensors[WORDS]})
    with pytest.warns(wn.WarpNetWarning, match="tie_word_embeddings.*differ"):
        network = tiny.load(folder)
    assert_array_equal(
        *(uncached_logits(each, [[3, 4]])[0] * sign for each, sign in ((network, -1), (tiny.load("decoders/llama"), 1)))
    )


@pytest.mark.parametrize(("changes", "window"), [({"drop": ["sliding_window"]}, 4096), ({}, None)])
def test_mistral_tells_an_absent_window_from_a_null(changes, window, tmp_path):
    config = {"sliding_window": None, "max_position_embeddings": 8192}
    network = tiny.load(altered("mistral", tmp_path, config=config, **changes))
    assert [block.attention.scores.window for block in network.blocks] == [window] * 2


@pytest.mark.parametrize(
    ("name", "changes", "has_head"),
    [
        ("qwen3-embedder", {"config": {"architectures": ["Qwen3ForCausalLM"]}}, False),
        ("qwen3-embedder", {"config": {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}}, True),
        ("qwen3-embedder", {"config": {"tie_word_embeddings": True}}, False),
        ("qwen3-classifier", {"config": {"architectures": ["Qwen3ForTokenClassification"]}}, False),
        ("mistral", {"config": {"is_causal": False}}, False),
    ],
)
def test_which_checkpoints_can_generate(name, changes, has_head, tmp_path):
    network = tiny.load(altered(name, tmp_path, **changes))
    assert (network.lm_head is not None, network.head) == (has_head, None)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", rope("llama", rope_type="dynamic", factor=2.0), "'rope_parameters.rope_type' is 'dynamic'"),
        ("llama", rope("llama", rope_type="proportional"), "'rope_parameters.rope_type' is 'proportional'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'rope_scaling.type' is 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is 0.5"),
        ("qwen2", rope("qwen2", mrope_section=[8, 12, 12]), "'rope_parameters.mrope_section'"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "'rope_parameters.full_attention'"),
        ("phi3", rope("phi3", rope_type="linear", factor=2), "'rope_parameters.rope_type' is 'linear'"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types'"),
        ("qwen3", {"head_dim": 1024}, "'head_dim' is 1024"),
        ("qwen3", {"hidden_act": "relu2"}, "'hidden_act' is 'relu2'"),
        ("qwen3", {"model_type": "qwen3_next"}, "'model_type' is 'qwen3_next'.*qwen2, qwen3"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "'quantization_config'.*hqq"),
        ("gpt2", {"add_cross_attention": True}, "'add_cross_attention'"),
        ("gpt2", {"pruned_heads": {"0": [0]}}, "'pruned_heads'"),
    ],
)
def test_unsupported_setting_is_refused_by_name(name, config, message, tmp_path):
    with pytest.raises(wn.UnsupportedError, match=f"config.json: .*{message}"):
        tiny.load(altered(name, tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"config": {"num_hidden_layers": 10**9}}, "no tensor 'layers.2."),
        ("gpt2", {"config": {"n_layer": 10**9}}, "no tensor 'h.2."),
        ("llama", {"config": {"num_hidden_layers": 1}}, "holds tensor 'layers.1."),
        ("llama", {"config": {"max_position_embeddings": 10**9}}, "'max_position_embeddings'"),
        ("llama", {"config": {"tie_word_embeddings": False}}, "no tensor 'lm_head.weight'"),
        ("llama", {"config": {"num_key_value_heads": 3}}, "'num_key_value_heads' is 3"),
        ("llama", {"config": {"num_key_value_heads": 2}}, r"k_proj.weight' has shape \(64, 128\)"),
        ("llama", {"config": {"head_dim": 63}}, "'head_dim' is 63"),
        ("llama", {"config": rope("llama", rope_theta=0)}, "'rope_parameters.rope_theta' is 0"),
        ("llama", {"config": rope("llama", rope_type="linear")}, "'rope_parameters.factor' is missing"),
        ("llama-3", {"config": rope("llama-3", high_freq_factor=1)}, "'rope_parameters.high_freq_factor' is 1"),
        ("phi3-longrope", {"config": rope("phi3-longrope", long_factor=[1] * 8)}, "long_factor.*6 positive numbers"),
        ("phi3", {"config": rope("phi3", partial_rotary_factor=0.1)}, "partial_rotary_factor' is 0.1"),
        ("qwen2", {"config": {"layer_types": ["sliding_attention"] * 2}}, "'layer_types'"),
        ("qwen2", {"config": {"model_type": "llama"}}, "holds tensor .*k_proj.bias"),
        ("qwen3", {"config": {"model_type": "llama"}}, "holds tensor .*k_norm.weight"),
        ("gpt2", {"tensors": without("1.attn.c_attn.bias")}, "no tensor 'h.1.attn.c_attn.bias'"),
        ("qwen3-classifier", {"tensors": without("score")}, "no tensor 'score.weight'"),
    ],
)
def test_checkpoint_that_disagrees_is_refused_promptly(name, changes, message, tmp_path):
    folder, start = altered(name, tmp_path, **changes), time.process_time()
    with pytest.raises(wn.CheckpointError, match=f"{name}.*{message}"):
        tiny.load(folder)
    assert time.process_time() - start < 2


def test_angles_keep_the_precision_of_float32(tmp_path):
    network = tiny.load(altered("llama", tmp_path, config={"max_position_embeddings": 70_000}), dtype="bfloat16")
    positions, angles = np.array([257, 2049, 69_999]), network.blocks[0].attention.rope
    rows = rotary_rows(positions, angles.speeds.numpy(), angles.short_rows, angles.gain)
    assert_allclose(rows[:, 0], np.cos(positions), atol=1e-6)


class Card(CpuBackend):
    """Stands in for a GPU with `free` bytes: it notes each upload, and keeps only the vectors."""

    name, traits = "card", CudaBackend.traits

    def __init__(self, free=1 << 40):
        self.free, self.uploaded = free, 0

    def free_bytes(self):
        return self.free - self.uploaded

    def upload(self, array, *, lasting=False):
        self.uploaded += array.nbytes
        array.reshape(-1).view(np.uint8).max()  # reads every page, as a copy would
        return wn.Tensor(array.shape, array.dtype.name, self, array.copy() if array.ndim == 1 else None)

    def upload_parts(self, shape, dtype, parts):
        if len(shape) == 1:
            return super().upload_parts(shape, dtype, parts)
        for part in parts:
            self.upload(part)
        return wn.Tensor(shape, dtype, self, None)


@pytest.mark.parametrize(
    ("name", "changes", "dtype"),
    [
        ("llama", {}, "bfloat16"),
        ("llama", {"drop": ["dtype"]}, "bfloat16"),
        ("llama", {"config": {"dtype": "float32"}}, "bfloat16"),
        ("mistral", {"drop": ["dtype"]}, "float16"),
        ("mistral", {"config": {"torch_dtype": "bfloat16"}}, "float16"),
        ("mistral", {"config": {"torch_dtype": "bfloat16"}, "drop": ["dtype"]}, "bfloat16"),
        ("mistral3-multimodal", {"config": {"text_config": {"dtype": "bfloat16"}}, "drop": ["dtype"]}, "bfloat16"),
    ],
)
def test_default_dtype(name, changes, dtype, tmp_path):
    checkpoint = Checkpoint.open(altered(name, tmp_path, **changes))
    assert (default_dtype(checkpoint, Card()), default_dtype(checkpoint, CpuBackend())) == (dtype, "float32")


def test_a_model_too_large_is_refused_with_the_numbers_before_any_upload(tmp_path):
    folder = altered("llama", tmp_path, tensors=lambda tensors: tensors | {HEAD: tensors[WORDS].copy()})
    card = Card(400_000)
    with pytest.raises(wn.OutOfMemoryError, match=r"616,960 bytes in float32, but card has 400,000 free.*bfloat16"):
        load_network(Checkpoint.open(folder), card, "float32")
    assert not card.uploaded
    load_network(Checkpoint.open(folder), card, "bfloat16")


def resident_bytes(path):
    """How much of a mapped file this process holds."""
    maps = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1:]
    assert maps
    return sum(int(entry.partition("Rss:")[2].split()[0]) << 10 for entry in maps)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "copies"), [("bfloat16", 0), ("float16", 1)])
def test_loading_copies_a_tensor_only_to_convert_it_and_lets_go_of_the_file(dtype, copies, tmp_path):
    inner, largest = 1 << 15, 2 * (1 << 15) * 128 * 2

    def widened(tensors):
        shapes = {name: (128, inner) if "down" in name else (inner, 128) for name in tensors if ".mlp." in name}
        return tensors | {name: np.ones(shape, NUMPY["bfloat16"]) for name, shape in shapes.items()}

    folder, resident = altered("llama", tmp_path, config={"intermediate_size": inner}, tensors=widened), []

    class Watched(Card):
        def upload(self, array, *, lasting=False):
            resident.append(resident_bytes(folder / "model.safetensors"))
            return super().upload(array)

    card = Watched()
    tracemalloc.start()
    try:
        load_network(Checkpoint.open(folder), card, dtype)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert card.uploaded > 3 * largest
    assert copies * largest < peak < (copies + 0.5) * largest
    assert max(resident) < largest / 2


def test_shards_beside_a_consolidated_file_are_read_by_their_index(tmp_path):
    folder = altered("llama-3", tmp_path)
    save_file({"tok_embeddings.weight": np.zeros((48, 32), np.float32)}, folder / "consolidated.safetensors")
    assert tiny.hidden_error("decoders/llama-3", folder) < TOLERANCE["float32"]
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(wn.MissingFileError, match="model-00002-of-00003"):
        tiny.load(folder)


@pytest.mark.parametrize("row", [0, 2048, 4096, 6144, 9999])
def test_rounding_to_float16_covers_every_block_and_reports_an_overflow_in_any(row, tmp_path):
    values = np.random.default_rng(0).standard_normal((10_000, 128), np.float32)

    def rounded():
        folder = altered("llama", tmp_path / str(values[row, 0]), tensors=lambda tensors: tensors | {"large": values})
        return Checkpoint.open(folder).weights().join({"large": values.shape}, "float16")

    assert (rounded() == values.astype(np.float16)).all()
    values[row, 0] = 1e5
    with pytest.raises(wn.UnsupportedError, match="too large for float16"):
        rounded()
