"""Makes the tiny random image models in this folder, and stores what transformers and PyTorch compute.

Run it with torch and transformers installed: `python -m tests.data.vision.make`. The pictures are made up, so the
answers of the real checkpoints are stored here too.
"""

import json
import shutil

import numpy as np
import torch
import transformers as tf
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.models.vision import FOLDER, NETWORKS, REAL, TEXTS, pictures, scene

LABELS = {"id2label": {0: "red", 1: "green", 2: "blue"}}
BODY = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
TOWER = {**BODY, "intermediate_size": 24}
SIGHT = {**TOWER, "image_size": 16, "patch_size": 4}
CROPPED = {"size": {"shortest_edge": 24}, "crop_size": {"height": 16, "width": 16}}
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789,!'/"


def clip_tokenizer():
    tokens = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "ca", "cat</w>", "<|startoftext|>", "<|endoftext|>"]
    return tf.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [("c", "a"), ("ca", "t</w>")])


def siglip_tokenizer():
    pieces = [(piece, -3.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁cat", "▁a", *LETTERS)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return tf.TokenizersBackend(tokenizer_object=tokenizer, pad_token="</s>", model_input_names=["input_ids"])


def clip(end, activation):
    text = {**TOWER, "vocab_size": 84, "max_position_embeddings": 24, "bos_token_id": 82, "eos_token_id": end}
    vision = {**SIGHT, "hidden_size": 24, "hidden_act": activation}
    return tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=10))


def recipes():
    """Each folder's model, image processor and tokenizer."""
    convnext, bit = tf.ConvNextImageProcessorPil, tf.BitImageProcessorPil
    stages = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 1]}
    yield "resnet", tf.ResNetForImageClassification(tf.ResNetConfig(**stages, **LABELS)), convnext(size=32), None
    odd = {"embedding_size": 5, "hidden_sizes": [5, 7], "depths": [1, 2], "hidden_act": "gelu"}
    config = tf.ResNetConfig(**odd, layer_type="basic", downsample_in_first_stage=True)
    yield "resnet-basic", tf.ResNetModel(config), convnext(size=37, crop_pct=0.95), None
    config = tf.ResNetConfig(**odd | {"hidden_sizes": [8, 12]}, downsample_in_bottleneck=True)
    yield "resnet-warped", tf.ResNetModel(config), convnext(size=384), None
    config = tf.Dinov2Config(**BODY, **LABELS, mlp_ratio=2, image_size=28, patch_size=4)
    yield "dinov2", tf.Dinov2ForImageClassification(config), bit(**CROPPED), None
    config = tf.Dinov2Config(**BODY, image_size=12, patch_size=4, use_swiglu_ffn=True, qkv_bias=False)
    yield "dinov2-gated", tf.Dinov2Model(config), bit(size={"height": 18, "width": 27}, do_center_crop=False), None
    yield "clip", clip(83, "quick_gelu"), tf.CLIPImageProcessorPil(**CROPPED), clip_tokenizer()
    yield "clip-early", clip(2, "gelu"), tf.CLIPImageProcessorPil(**CROPPED), clip_tokenizer()
    text = {**TOWER, "hidden_size": 24, "projection_size": 16, "vocab_size": 46, "max_position_embeddings": 24}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=SIGHT))
    yield "siglip", model, tf.SiglipImageProcessorPil(size={"height": 16, "width": 16}), siglip_tokenizer()


def randomize(model):
    """Every tensor, with values that float16 and bfloat16 both hold exactly."""
    for name, tensor in model.eval().state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn_like(tensor)
            is_gain = tensor.ndim == 1 and name.endswith(("weight", "running_var", "lambda1"))
            values = 1 + noise / 8 if is_gain else noise * (tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.2)
            tensor.copy_(values.half().bfloat16())
    return model


def answers(model, processor, tokenizer, images):
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    if tokenizer is None:
        found = {"images": model.base_model(pixels).pooler_output.flatten(1)}
        return found | ({"logits": model(pixels).logits} if hasattr(model, "classifier") else {})
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=24, return_tensors="pt")
    texts = model.get_text_features(**tokens).pooler_output
    return {"images": model.get_image_features(pixels).pooler_output, "texts": texts, "ids": tokens["input_ids"]}


def main():
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    stored = {}
    for name, model, processor, tokenizer in recipes():
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        stored[name] = answers(randomize(model), processor, tokenizer, pictures())
        for part in filter(None, (model.half(), processor, tokenizer)):
            part.save_pretrained(FOLDER / name)
        if tokenizer:  # on one line
            path = FOLDER / name / "tokenizer.json"
            path.write_text(json.dumps(json.loads(path.read_text())))
    for name, kind in zip(REAL, (tf.AutoModelForImageClassification, tf.AutoModel), strict=True):
        processor = tf.AutoImageProcessor.from_pretrained(name, backend="pil")
        found = answers(kind.from_pretrained(name), processor, None, [scene(300, 451)])
        stored[name] = {"logits": found["logits"]} if "logits" in found else found
    for name, (build, shape) in NETWORKS.items():
        network, x = randomize(build(torch.nn)), torch.randn(shape).half().bfloat16().float()
        stored[name] = {"x": x, "y": network(x), **{f"state.{key}": each for key, each in network.state_dict().items()}}
    arrays = {
        f"{name}/{key}": np.array(each.numpy(), order="C") for name in stored for key, each in stored[name].items()
    }
    save_file(arrays, FOLDER / "answers.safetensors")


if __name__ == "__main__":
    main()
