"""Makes this folder's checkpoints, of tiny random Llamas.

It needs torch, transformers and compressed-tensors. Those libraries quantise the weights, and `expected.safetensors`
has transformers' logits with the weights as they read them back.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

HERE = Path(__file__).parent
IDS = torch.arange(24) * 7 % 48
# The model's width, its MLP's and its head's; then the method's settings.
CASES = {
    "block": ((256, 128, 128), {"weight_block_size": (128, 128)}),
    "block-e8m0": ((48, 48, 16), {"weight_block_size": (16, 16), "scale_fmt": "ue8m0"}),
    "compressed-tensor": ((32, 40, 24), {"strategy": "tensor"}),
    "compressed-channel": ((64, 48, 32), {"strategy": "channel"}),
    "compressed-block": ((136, 24, 16), {"strategy": "block", "block_structure": [128, 128]}),
}


def fine_grained(weight, settings):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    tensors = Fp8Quantize(quantizer).convert({"x.weight": weight})
    read = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    return {name[2:]: value for name, value in tensors.items()}, read, quantizer.quantization_config.to_dict()


def compressed(weight, settings):
    arguments, static = QuantizationArgs(num_bits=8, type="float", **settings), settings["strategy"] == "tensor"
    inputs = QuantizationArgs(num_bits=8, type="float", strategy="tensor" if static else "token", dynamic=not static)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs)
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (128, 128)}[settings["strategy"]]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    scales = (scales[0] if static else scales).bfloat16()
    tensors = FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scales.float()}, scheme)
    read = FloatQuantizationCompressor.decompress(tensors, scheme)["weight"]
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="float-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    tensors |= {"weight_scale": scales} | ({"input_scale": torch.ones(1).bfloat16()} if static else {})
    return tensors, read, config.model_dump(mode="json")


expected = {}
for case, ((width, inner, head), settings) in CASES.items():
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": inner, "head_dim": head, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=48, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.architectures, config.dtype, config.max_position_embeddings = ["LlamaForCausalLM"], torch.bfloat16, 128
    model = LlamaForCausalLM(config).float().eval()
    for parameter in model.parameters():  # not the rotary frequencies, which stay in float32
        parameter.data = parameter.data.bfloat16().float()
    stored = {name: value.bfloat16() for name, value in model.state_dict().items() if name != "lm_head.weight"}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight.data * torch.rand(()).add(1) * torch.linspace(1, 3, layer.in_features)
            tensors, layer.weight.data, own = (compressed if "compressed" in case else fine_grained)(weight, settings)
            torch.testing.assert_close(layer.weight.data, weight, rtol=0.07, atol=1e-4)
            stored |= {f"{name}.{key}": value.contiguous() for key, value in tensors.items()}
    (HERE / case).mkdir(exist_ok=True)
    save_file(stored, HERE / case / "model.safetensors")
    (HERE / case / "config.json").write_text(json.dumps(config.to_diff_dict() | {"quantization_config": own}))
    expected[case] = model(IDS[None]).logits[0].detach()
save_file(expected, HERE / "expected.safetensors")
