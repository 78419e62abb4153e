"""The launches of an encoder, a decoder and a quantised decoder of real widths, against stored lists.

An unchanged list shows without a GPU that a refactoring changed neither results nor speed. After a deliberate change,
rewrite the lists with `pytest tests/emulated/test_snapshots.py --update-snapshots` and read the difference.
"""

import json
import math
from pathlib import Path

import pytest

import warpnet as wn
from tests.emulated import device, kernels

FOLDER = Path(__file__).with_name("snapshots")
BERT = {"model_type": "bert", "num_hidden_layers": 2, "vocab_size": 1000}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def bert_shapes():
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, 768) for name, rows in BERT_TABLES.items()}
    vectors = {"embeddings.LayerNorm": (768,)}
    for index in range(2):
        vectors |= {f"encoder.layer.{index}.{name}": shape for name, shape in BERT_LAYERS.items()}
    shapes |= {f"{name}.weight": shape for name, shape in vectors.items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in vectors.items()}


BERT_TABLES = {"word": 1000, "position": 512, "token_type": 2}
BERT_LAYERS = {
    **{f"attention.{name}": (768, 768) for name in ("self.query", "self.key", "self.value", "output.dense")},
    "attention.output.LayerNorm": (768,),
    "intermediate.dense": (3072, 768),
    "output.dense": (768, 3072),
    "output.LayerNorm": (768,),
}
LLAMA_LAYERS = {
    "input_layernorm": (2048,),
    "self_attn.q_proj": (2048, 2048),
    "self_attn.k_proj": (512, 2048),
    "self_attn.v_proj": (512, 2048),
    "self_attn.o_proj": (2048, 2048),
    "post_attention_layernorm": (2048,),
    "mlp.gate_proj": (8192, 2048),
    "mlp.up_proj": (8192, 2048),
    "mlp.down_proj": (2048, 8192),
}


def llama_shapes():
    shapes = {f"layers.{index}.{name}.weight": shape for index in range(2) for name, shape in LLAMA_LAYERS.items()}
    return shapes | {"embed_tokens.weight": (8192, 2048), "norm.weight": (2048,)}


def zero_checkpoint(folder, config, shapes):
    """Weights of float16 zeros, in a sparse file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


class Recorder:
    """Lists the launches that an emulated device is given, and runs none."""

    def __init__(self, gpu, monkeypatch):
        self._gpu, self._graphs, self.lines = gpu, [], []
        monkeypatch.setattr(device, "FRESH_BYTE", 0)
        monkeypatch.setattr(kernels, "run", lambda find, launches, dependent: self._graphs.append(launches))

    def note(self, title, call, *, graph=-1):
        """Add the launches of one of the graphs that `call` runs."""
        self._graphs.clear()
        call()
        launches = self._graphs[graph]
        arena = launches[0][1]["out"] // device.SPAN
        self.lines.append(f"# {title}")
        for kernel, params in launches:
            fields = (
                f"{name}={self._text(value, arena)}" for name, value in sorted(params.items()) if _shows(name, value)
            )
            self.lines.append(" ".join([kernel, *fields]))

    def _text(self, value, arena):
        if isinstance(value, tuple):
            return ",".join(self._text(item, arena) for item in value if item)
        if isinstance(value, float):
            return f"{value:.5g}"
        if value < 1 << 32:
            return str(int(value))
        block, offset = divmod(value, device.SPAN)
        return "host" if block == 0 else f"arena+{offset}" if block == arena else f"constant+{offset}"


def _shows(name, value):
    """Zeros are left out, and so are the offsets in shared memory, which follow from the rest."""
    return not name.startswith("layout_") and (any(value) if isinstance(value, tuple) else bool(value))


def encoder(recorder, folder):
    model = wn.load(zero_checkpoint(folder, BERT, bert_shapes()), "cuda", "float16")
    for count, length in ((1, 128), (8, 100), (32, 512)):
        recorder.note(f"{count} x {length}", lambda: model.embed([[1] * length] * count))  # noqa: B023


def decoder(recorder, folder, quantize=None):
    model = wn.load(zero_checkpoint(folder, LLAMA, llama_shapes()), "cuda", "bfloat16", quantize)
    for count, length in ((1, 128), (1, 2048), (4, 30), (32, 100)):
        prompts = [[count + row] * length for row in range(count)]
        for title, new_tokens in ("prefill", 1), ("decode", 2):
            prompts = [[ids[0] + 100, *ids[1:]] for ids in prompts]  # so that no prefix is reused
            recorder.note(
                f"{title}, {count} x {length}",
                lambda: model.generate_batch(prompts, max_new_tokens=new_tokens),  # noqa: B023
            )


CASES = {"encoder": encoder, "decoder": decoder, "int4-decoder": lambda *arguments: decoder(*arguments, "int4")}


@pytest.mark.parametrize("name", CASES)
def test_launches_are_as_stored(backend, name, tmp_path, monkeypatch, request):
    recorder = Recorder(backend.gpu, monkeypatch)
    CASES[name](recorder, tmp_path)
    path = FOLDER / f"{name}.txt"
    if request.config.getoption("--update-snapshots"):
        path.write_text("\n".join(recorder.lines) + "\n")
    assert recorder.lines == path.read_text().splitlines()
