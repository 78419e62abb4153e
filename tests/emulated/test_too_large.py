"""Qwen3-30B-A3B on a card that cannot hold it: nothing is read, and the error names the options that fit."""

import json
import math

import pytest

import warpnet as wn
from tests.models import released


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model at its full size, in a file whose tensors are one hole."""
    config, folder = (
        json.loads((released.FOLDER / "Qwen3-30B-A3B.json").read_text())["config"],
        tmp_path_factory.mktemp("moe"),
    )
    layer = {f"self_attn.{name}_proj": (rows, 2048) for name, rows in zip("qkvo", (4096, 512, 512, 4096), strict=True)}
    layer |= {
        f"mlp.experts.{index}.{name}_proj": (768, 2048) for index in range(128) for name in ("gate", "up", "down")
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(48) for name, shape in layer.items()}
    header, size = {}, 0
    for name, shape in (shapes | dict.fromkeys(("model.embed_tokens", "lm_head"), (151936, 2048))).items():
        start, size = size, size + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    (folder / "config.json").write_text(json.dumps(config))
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("gigabytes", "quantize", "message"),
    [
        (
            24,
            None,
            r"take 61,0\S+ bytes in bfloat16, but cuda:0 has 24,000,000,000 free.* use quantize='int4', .* 18,6",
        ),
        (24, "int8", r"take 31,7\S+ bytes quantised, .* use quantize='int4', which takes 18,6\S+$"),
        (48, None, r"use quantize='int8', which takes 31,7\S+ or quantize='int4'"),
        (16, "int4", "use a smaller model"),
    ],
)
def test_the_error_names_what_would_fit(backend, folder, gigabytes, quantize, message):
    backend.gpu.capacity = gigabytes * 10**9
    with pytest.raises(wn.OutOfMemoryError, match=message):
        wn.load(folder, "cuda", quantize=quantize)
    assert not backend.gpu.used
