"""Makes this folder's checkpoints, of one tiny Llama with random codes and scales.

It needs torch, transformers, auto-round and compressed-tensors. Those libraries pack the codes, and their own reading
of the result is checked against the weights. `expected.safetensors` has the logits, from transformers.
"""

import json
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors.naive_quantized.base import IntQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
IDS = torch.arange(24) * 7 % 48
# The method, bits, columns in a group (or None for a whole row), and whether it is symmetric.
CASES = {
    "gptq-act-order": ("gptq", 4, 32, False),
    "gptq-v2": ("gptq_v2", 8, 64, False),
    "gptq-symmetric": ("gptq", 4, None, True),
    "awq": ("awq", 4, 64, False),
    "compressed-asymmetric": ("compressed-tensors", 4, 32, False),
    "compressed-w4a16": ("compressed-tensors", 4, 128, True),
    "compressed-w8a16": ("compressed-tensors", 8, None, True),
    "compressed-w8a8": ("compressed-tensors", 8, None, True),
}


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def gptq(weight, scales, zeros, bits, group, method, groups):
    """The packer takes the columns in order, and the reader follows `g_idx`."""
    kind = qlinear_torch_zp if method == "gptq" else qlinear_torch
    layer = kind.QuantLinear(bits, group, weight.shape[1], len(weight), bias=False, g_idx=True)
    layer.device = "cpu"  # which one of the packers expects
    layer.pack(linear_of(weight), scales.float(), zeros.float(), device="cpu")
    layer.g_idx = groups.int()
    tensors = dict(layer.state_dict()) | {"bias": torch.zeros(len(weight)).half()}  # as AutoGPTQ saves
    return tensors, layer(torch.eye(weight.shape[1])).T, {"quant_method": "gptq", "checkpoint_format": method}


def awq(weight, scales, zeros, bits, group):
    layer = WQLinear_GEMM.from_linear(
        linear_of(weight), bits, group, scales=scales.T.float(), zeros=zeros.T.float(), device="cpu"
    )
    read = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, bits, group).T
    return (
        dict(layer.state_dict()),
        read,
        {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": ["o_proj"]},
    )


def compressed(weight, scales, zeros, bits, group, symmetric):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, **strategy)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    given = {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": (zeros - 2 ** (bits - 1)).char()}
    tensors = PackedQuantizationCompressor.compress(given, scheme) | {"weight_scale": scales}
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format="pack-quantized", quantization_status="compressed", ignore=["lm_head"]
    )
    return tensors, PackedQuantizationCompressor.decompress(tensors, scheme)["weight"], config.model_dump(mode="json")


def w8a8(weight, scales):
    """With a static scale for the activations, which the expected logits leave unrounded."""
    inputs = QuantizationArgs(num_bits=8, strategy="tensor")
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=8, strategy="channel"), input_activations=inputs
    )
    given = {"weight": weight, "weight_scale": scales.float(), "input_scale": torch.tensor([0.03])}
    tensors = IntQuantizationCompressor.compress(given, scheme) | {"weight_scale": scales}
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format="int-quantized", quantization_status="compressed", ignore=["lm_head"]
    )
    return tensors, IntQuantizationCompressor.decompress(tensors, scheme)["weight"], config.model_dump(mode="json")


expected = {}
for case, (method, bits, group, symmetric) in CASES.items():
    torch.manual_seed(0)
    dtype = torch.bfloat16 if method == "compressed-tensors" and case != "compressed-w8a8" else torch.float16
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=48, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.architectures, config.dtype, config.max_position_embeddings = ["LlamaForCausalLM"], dtype, 128
    model = LlamaForCausalLM(config).float().eval()
    for parameter in model.parameters():  # not the rotary frequencies, which stay in float32
        parameter.data = parameter.data.to(dtype).float()
    stored = {name: value.to(dtype) for name, value in model.state_dict().items() if name != "lm_head.weight"}
    for name, layer in model.model.named_modules(prefix="model"):
        if not isinstance(layer, torch.nn.Linear) or (case == "awq" and "o_proj" in name):
            continue
        (rows, columns), middle = layer.weight.shape, 2 ** (bits - 1)
        size = group or columns
        codes = torch.randint(0, 2 * middle, (rows, columns))
        scales = ((torch.rand(rows, columns // size) + 0.5) * 0.1 / middle).to(dtype)
        zeros = torch.full(scales.shape, middle) if symmetric else torch.randint(1, 2 * middle, scales.shape)
        groups = torch.arange(columns) // size
        weight = (codes - zeros[:, groups]) * scales.float()[:, groups]
        if case == "gptq-act-order":  # matrices with one input have one order
            groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(int("down" in name)))]
        if case == "compressed-w8a8":
            tensors, read, settings = w8a8(weight, scales)
        elif method == "compressed-tensors":
            tensors, read, settings = compressed(weight, scales, zeros, bits, group, symmetric)
        else:
            arguments = weight, scales, zeros, bits, size
            tensors, read, settings = awq(*arguments) if method == "awq" else gptq(*arguments, method, groups)
            settings |= {"bits": bits, "group_size": group or -1, "desc_act": case == "gptq-act-order"}
        layer.weight.data = (codes - zeros[:, groups]) * scales.float()[:, groups]
        torch.testing.assert_close(read.float(), layer.weight.data, rtol=2**-7, atol=0)
        del stored[f"{name}.weight"]
        stored |= {f"{name}.{key}": value.contiguous() for key, value in tensors.items()}
    (HERE / case).mkdir(exist_ok=True)
    save_file(stored, HERE / case / "model.safetensors")
    (HERE / case / "config.json").write_text(json.dumps(config.to_diff_dict() | {"quantization_config": settings}))
    expected[case] = model(IDS[None]).logits[0].detach()
save_file(expected, HERE / "expected.safetensors")
