"""Makes this folder's files with llama.cpp's own converter and tools.

    python tests/data/gguf/make.py LLAMA_CPP_SOURCE

It needs torch and transformers, and `llama-quantize` and `llama-gguf-split` on the PATH. The tiny checkpoints have no
tokenizer, so the converter is told to write none.
"""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

HERE = Path(__file__).parent
DECODERS = HERE.parent / "tiny" / "decoders"
TYPES = {
    **{"gpt2": "f16", "llama-3": "bf16", "phi3-longrope": "f32", "qwen2-yarn": "f16", "qwen3": "bf16"},
    **dict.fromkeys(("granite-4", "granite-awkward", "ministral3-windowed", "smollm3"), "f16"),
    **dict.fromkeys(("qwen3.5-moe", "qwen3.5-multimodal"), "f16"),
    **dict.fromkeys(("gemma2", "gemma3-multimodal", "gemma4", "gemma4-experts"), "f16"),
}
FAMILIES = (
    "Gemma2",
    "Gemma3",
    "Gemma4",
    "Llama",
    "Phi3",
    "Qwen2",
    "Qwen3",
    "Granite",
    "GraniteMoeHybrid",
    "Ministral3",
    "SmolLM3",
    "Qwen3_5",
    "Qwen3_5Moe",
)
# Every type that WarpNet reads, with three different ones among Q, K and V.
MIXTURE = {
    **{"attn_q": "q4_k", "attn_k": "q5_0", "attn_v": "q6_k", "attn_output": "q5_k"},
    **{"ffn_gate": "q4_0", "ffn_up": "q4_1", "ffn_down": "q5_1", "token_embd": "q8_0"},
}


def convert(folder, target, kind):
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--outtype", kind]
    sys.argv += ["--no-mtp"] if target.name.startswith("qwen3.5") else []
    sys.argv += ["--sentence-transformers-dense-modules"] if target.name.startswith("embedding") else []
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def embedding_gemma(folder):
    """With its modules, of which the converter takes the two Dense ones if asked."""
    from tests.foreign.gguf_files import embedding_gemma_folder

    tensors = load_file(embedding_gemma_folder(folder) / "model.safetensors")
    save_file({key: value.astype("float32") for key, value in tensors.items()}, folder / "model.safetensors")
    count_gemmas_tokens(folder)
    return folder


def count_gemmas_tokens(folder):
    """The converter cuts the embedding to the tokenizer's size."""
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * 48}, "added_tokens": []}))


def nomic_bert(folder):
    """With a tokenizer, modules, and the settings of its authors' code, which the converter asks for."""
    from transformers import AutoTokenizer

    from tests.foreign.gguf_files import nomic_folder

    config = json.loads((nomic_folder(folder) / "config.json").read_text())
    config |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
    config |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    config |= {"n_positions": 8192, "rotary_emb_scale_base": None}
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    get_model_class("NomicBertModel").get_vocab_base_pre = lambda self, tokenizer: "bert-bge"
    return folder


def wide_llama(folder):
    """The K types need rows of 256 weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=48, num_hidden_layers=1, initializer_range=0.08, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


source = Path(sys.argv[1])
sys.path[:0] = [str(HERE.parents[2]), str(source), str(source / "gguf-py")]
from conversion import get_model_class  # noqa: E402

get_model_class("Ministral3ForCausalLM").Ministral3Model.set_vocab = lambda self: self._set_vocab_none()
for name in ("GPT2LMHeadModel", *(f"{family}ForCausalLM" for family in FAMILIES)):
    get_model_class(name).set_vocab = lambda self: self._set_vocab_none()

with tempfile.TemporaryDirectory() as scratch:
    for name, kind in TYPES.items():
        folder = Path(shutil.copytree(DECODERS / name, f"{scratch}/{name}", ignore=shutil.ignore_patterns("expected*")))
        config = json.loads((folder / "config.json").read_text())
        if name == "gpt2":
            config["n_ctx"] = config["n_positions"]
        if name == "granite-4":  # as the released models have them
            config |= {"layer_types": ["attention"] * 2, "num_experts_per_tok": 0, "time_step_limit": None}
        if name.startswith(("qwen3.5", "gemma")):  # or the converter would add 1 to the norms in float16
            tensors = load_file(folder / "model.safetensors")
            save_file({key: value.astype("float32") for key, value in tensors.items()}, folder / "model.safetensors")
        if name.startswith("gemma"):
            count_gemmas_tokens(folder)
        (folder / "config.json").write_text(json.dumps(config))
        convert(folder, HERE / f"{name}.gguf", kind)
    subprocess.run(["llama-gguf-split", "--split-max-tensors", "12", HERE / "llama-3.gguf", HERE / "split"], check=True)
    convert(nomic_bert(Path(scratch, "nomic")), HERE / "nomic-bert.gguf", "f16")
    convert(embedding_gemma(Path(scratch, "embedder")), HERE / "embedding-gemma.gguf", "f32")
    wide_llama(f"{scratch}/wide")
    convert(f"{scratch}/wide", f"{scratch}/wide.gguf", "f32")
    choices = [word for name, kind in MIXTURE.items() for word in ("--tensor-type", f"{name}={kind}")]
    subprocess.run(["llama-quantize", *choices, f"{scratch}/wide.gguf", HERE / "mixed.gguf", "Q4_K_M"], check=True)
