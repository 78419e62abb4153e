"""What a decoder's process holds on the CPU beside its weights and its cache."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import warpnet as wn
from tests.models import tiny
from tests.models.test_decoder_loading import resident_bytes
from tests.native.test_wide_models import IDS, write_llama
from tests.tasks.test_real_experts import GRANITE
from warpnet.backends.native import library
from warpnet.backends.numpy import CPU
from warpnet.checkpoint import Checkpoint
from warpnet.core import ops
from warpnet.core.operands import Angles, Heads, Rotation
from warpnet.models.layers.rope import Rope, frequencies

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_PEAK = """
import sys
import warpnet as wn
from benchmarks.harness.memory import peak_host_mb

wn.load(sys.argv[1], "cpu").generate(list(range(100, 612)), max_new_tokens=16, temperature=0, ignore_eos=True)
print(peak_host_mb())
"""


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3-longrope"])
def test_a_long_context_takes_no_memory(name, tmp_path):
    longer = tiny.altered(f"decoders/{name}", tmp_path, config={"max_position_embeddings": 1 << 20})
    assert tiny.load(longer).weight_bytes == tiny.load(f"decoders/{name}").weight_bytes


@pytest.mark.parametrize("width", [2, 22, 512])
@pytest.mark.parametrize("short_tokens", [0, 100])
def test_computed_angles_rotate_as_their_table_does(variant, width, short_tokens):
    rope = Rope(frequencies(1e4, width), (1 << 21) // width, 1.2, short_tokens, frequencies(50, width))
    positions = wn.tensor([0, 1, 99, 100, 101, 2049, rope.rows - 1], "int32", "cpu")
    qkv = CPU.upload(np.random.default_rng(0).normal(size=(7, 4 * width)).astype(np.float32))

    def rotated(table):
        return ops.Rotary(qkv, Heads(2, 1, width), Rotation(positions, table)).run().numpy()

    expected, angles = rotated(CPU.upload(rope.table())), Angles(CPU.upload(rope.speeds), rope.rows, short_tokens, 1.2)
    np.testing.assert_allclose(rotated(angles), expected, rtol=0, atol=1e-6)
    with wn.use_kernels("numpy"):
        np.testing.assert_allclose(rotated(angles), expected, rtol=0, atol=1e-6)


@needs_proc
def test_reading_the_norms_maps_none_of_the_file(tmp_path):
    folder = write_llama(tmp_path, "float32", "float32")
    model = wn.load(folder, "cpu")
    model.forward(IDS)
    path = folder / "model.safetensors"
    assert str(path) not in Path("/proc/self/maps").read_text() or resident_bytes(path) == 0


@needs_proc
@pytest.mark.skipif(not library.variants(), reason="NumPy widens 16-bit weights")
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "layers", "kv_width"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 192), (GRANITE, 24, 512)]
)
def test_a_real_decoder_peaks_within_150_mb_of_its_files_and_cache(name, layers, kv_width):
    stored = sum(path.stat().st_size for path in Checkpoint.open(name).folder.glob("*.safetensors"))
    cache = (512 + 16) * layers * 2 * kv_width * 4
    printed = subprocess.check_output([sys.executable, "-c", _PEAK, name], cwd=Path(__file__).parents[2])
    assert stored + cache < float(printed) * 1e6 < stored + cache + 150e6
