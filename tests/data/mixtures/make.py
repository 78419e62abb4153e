"""Makes a tiny gpt-oss in MXFP4 with transformers' logits, and GGUF files of mixtures with llama.cpp's own converter.

    python tests/data/mixtures/make.py LLAMA_CPP_SOURCE

It needs torch, transformers and accelerate.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GptOssConfig, GptOssForCausalLM

HERE = Path(__file__).parent
MXFP4, DECODERS = HERE / "gpt-oss-mxfp4", HERE.parent / "tiny" / "decoders"
IDS = [index * 7 % 48 for index in range(40)]


def make_mxfp4():
    torch.manual_seed(0)
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "truncate": False}
    config = GptOssConfig(
        **{"vocab_size": 48, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2},
        **{"sliding_window": 9, "max_position_embeddings": 256},
        rope_parameters=rope | {"original_max_position_embeddings": 64},
    )
    model = GptOssForCausalLM(config)
    for name, parameter in model.named_parameters():
        parameter.copy_(0.15 * torch.randn_like(parameter) + ("norm" in name))
    model.bfloat16().save_pretrained(MXFP4)
    tensors = load_file(MXFP4 / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    save_file(tensors, MXFP4 / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = json.loads((MXFP4 / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    (MXFP4 / "config.json").write_text(json.dumps(settings))
    model = GptOssForCausalLM.from_pretrained(
        MXFP4, attn_implementation="eager", experts_implementation="eager"
    ).float()
    save_file({"logits": model(torch.tensor([IDS])).logits[0]}, HERE / "gpt-oss-mxfp4.safetensors")


with torch.no_grad():
    make_mxfp4()

source = Path(sys.argv[1])
sys.path[:0] = [str(source), str(source / "gguf-py")]
from conversion import get_model_class  # noqa: E402

for family in ("Mixtral", "GraniteMoe", "Qwen3Moe", "GptOss"):  # the tiny checkpoints have no tokenizer
    get_model_class(f"{family}ForCausalLM").set_vocab = lambda self: self._set_vocab_none()
for folder in (MXFP4, *(DECODERS / name for name in ("mixtral-windowed", "granite-moe", "qwen3-moe"))):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, f"{scratch}/{folder.name}", ignore=shutil.ignore_patterns("expected*"))
        if folder.name == "qwen3-moe":  # one layer keeps the file small
            tensors = {
                name: x for name, x in load_file(copy + "/model.safetensors").items() if ".layers.1." not in name
            }
            save_file(tensors, copy + "/model.safetensors")
            config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
            Path(copy, "config.json").write_text(json.dumps(config))
        sys.argv = ["convert", copy, "--outfile", str(HERE / f"{folder.name}.gguf"), "--outtype", "f16"]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
