"""Tiny Whisper checkpoints, whose weights come from a seed. make_answers.py stores what transformers makes of them."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ANSWERS = Path(__file__).with_name("answers.json")
LANGUAGES = ("en", "es", "ja")
_MARKS = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
SPECIAL = {f"<|{name}|>": 256 + n for n, name in enumerate(("endoftext", "startoftranscript", *LANGUAGES, *_MARKS))}
END, START, NO_TIMESTAMPS = SPECIAL["<|endoftext|>"], SPECIAL["<|startoftranscript|>"], SPECIAL["<|notimestamps|>"]
WINDOW_SECONDS = 2
# The first has shapes that a GPU's fastest kernels take. The second knows only English.
SHAPES = {
    "whisper": {"d_model": 128, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 80},
    "whisper-awkward": {"d_model": 30, "encoder_attention_heads": 2, "decoder_attention_heads": 3, "num_mel_bins": 13},
}
# A call's seconds of audio and its options.
CALLS = {
    "whisper": [
        (1.3, {}),
        (1.6, {"timestamps": True}),
        (0.4, {"language": "ja", "translate": True}),
        (1.0, {"language": "es", "prompt": "Ana, Iker"}),
        (7.1, {}),
    ],
    "whisper-awkward": [(1.7, {}), (5.2, {"timestamps": True})],
}
SCORED = [START, *np.random.RandomState(0).randint(NO_TIMESTAMPS + 100, size=69).tolist()]  # which passes a page's end


def sound(seconds, seed=0):
    """Tones that change four times a second, over noise."""
    random, count = np.random.RandomState(seed), round(seconds * 16000)
    pitch = np.repeat(random.uniform(0.05, 1.5, count // 4000 + 1), 4000)[:count]
    return (0.3 * np.sin(pitch.cumsum()) + random.normal(0, 0.01, count)).astype(np.float32)


def write(name, folder, config=None, generation=None):
    """The checkpoint, with any of these settings changed."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        **SHAPES[name],
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        "encoder_ffn_dim": 2 * SHAPES[name]["d_model"],
        "decoder_ffn_dim": 64,
        "max_source_positions": 50 * WINDOW_SECONDS,
        "max_target_positions": 80,
        "vocab_size": NO_TIMESTAMPS + 2 + 50 * WINDOW_SECONDS,
        "decoder_start_token_id": START,
        **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), END),
        **(config or {}),
    }
    kept = {END, *map(ord, string.ascii_letters + " ")}
    saved = {
        **{key: value for key, value in config.items() if key.endswith("token_id")},
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "prev_sot_token_id": SPECIAL["<|startofprev|>"],
        "suppress_tokens": sorted(set(range(NO_TIMESTAMPS + 1)) - kept),
        "begin_suppress_tokens": [ord(" "), END],
        "max_initial_timestamp_index": 10,
        "max_new_tokens": 20,
        "is_multilingual": name == "whisper",
    }
    if saved["is_multilingual"]:
        saved["lang_to_id"] = {f"<|{code}|>": SPECIAL[f"<|{code}|>"] for code in LANGUAGES}
        saved["task_to_id"] = {task: SPECIAL[f"<|{task}|>"] for task in ("transcribe", "translate")}
    files = {
        "config": config,
        "generation_config": saved | (generation or {}),
        "preprocessor_config": {
            "feature_size": config["num_mel_bins"],
            "chunk_length": config["max_source_positions"] // 50,
        },
        "tokenizer_config": {"tokenizer_class": "WhisperTokenizer"},
        "tokenizer": _tokenizer(),
    }
    for file, values in files.items():
        (folder / f"{file}.json").write_text(json.dumps(values))
    save_file(_weights(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tokenizer():
    """Each byte is the token of that id."""
    unprintable = [byte for byte in range(256) if not (0x21 <= byte < 0x7F or (byte > 0xA0 and byte != 0xAD))]
    vocab = {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for text, token in SPECIAL.items()],
        **dict.fromkeys(("normalizer", "post_processor", "truncation", "padding")),
        **dict.fromkeys(("pre_tokenizer", "decoder"), byte_level),
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def _weights(config):
    """Multiples of 2^-8 below 1, or of 2^-7 below 2, which every dtype holds exactly."""
    random, width, tensors = np.random.RandomState(1), config["d_model"], {}

    def add(name, *shape, deviation=0.2, mean=0):
        values = random.normal(0, deviation, shape).clip(-0.99, 0.99)
        steps = 128 if mean else 256
        tensors[f"model.{name}"] = (np.round(values * steps) / steps + mean).astype(np.float32)

    def layer(name, *shape):
        is_norm = len(shape) == 1
        add(f"{name}.weight", *shape, deviation=0.2 if is_norm else 1.3 / np.sqrt(np.prod(shape[1:])), mean=is_norm)
        if not name.endswith("k_proj"):
            add(f"{name}.bias", shape[0], deviation=0.05)

    layer("encoder.conv1", width, config["num_mel_bins"], 3)
    layer("encoder.conv2", width, width, 3)
    add("encoder.embed_positions.weight", config["max_source_positions"], width)
    add("decoder.embed_positions.weight", config["max_target_positions"], width, deviation=1)
    add("decoder.embed_tokens.weight", config["vocab_size"], width, deviation=2 / np.sqrt(width))
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        layer(f"{side}.layer_norm", width)
        for block in (f"{side}.layers.{index}" for index in range(config[f"{side}_layers"])):
            for attention in attentions:
                layer(f"{block}.{attention}_layer_norm", width)
                for part in ("q", "k", "v", "out"):
                    layer(f"{block}.{attention}.{part}_proj", width, width)
            layer(f"{block}.final_layer_norm", width)
            layer(f"{block}.fc1", config[f"{side}_ffn_dim"], width)
            layer(f"{block}.fc2", width, config[f"{side}_ffn_dim"])
    return tensors
