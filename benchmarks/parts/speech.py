"""Whisper large-v3-turbo's shape in float16, from samples on the host to text, against transformers' batched generate.

Weights are random and no token ends a reply, so every window gets the same number of tokens. transformers takes windows
of exactly 30 s, all in one batch, with its spectrograms on the GPU. WarpNet cuts at pauses, and has a few more.
"""

import json
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers

import warpnet as wn
from benchmarks.checkpoints import word_tokenizer
from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare

_RATE, _WINDOW_SECONDS, _TOKENS = 16_000, 30, 100
_PEER = "transformers"
_END, _START, _ENGLISH, _TRANSCRIBE, _NO_TIMESTAMPS, _VOCABULARY = 50257, 50258, 50259, 50360, 50364, 51866
_IDS = {"decoder_start_token_id": _START, **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), _END)}
_SHAPE = {
    "d_model": 1280,
    "encoder_layers": 32,
    "decoder_layers": 4,
    "num_mel_bins": 128,
    "vocab_size": _VOCABULARY,
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 20),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 5120),
}
_GENERATION = {
    **_IDS,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": _ENGLISH},
    "task_to_id": {"translate": _TRANSCRIBE - 1, "transcribe": _TRANSCRIBE},
    "no_timestamps_token_id": _NO_TIMESTAMPS,
    "suppress_tokens": list(range(_END, _VOCABULARY)),
    "max_new_tokens": _TOKENS,
}


def cases(setup: Setup) -> list[Case]:
    """A long recording and a single window."""
    return [
        Case("Whisper large-v3-turbo", name, partial(_measure, setup, seconds), partial(prepare, setup), limit_s=40)
        for name, seconds in (("an hour of audio", 3600), ("30 s of audio", _WINDOW_SECONDS))
    ]


class Peer:
    """The same weights in transformers."""

    def __init__(self) -> None:
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = transformers.WhisperConfig(**_SHAPE, **_IDS)
            self.model = transformers.WhisperForConditionalGeneration(config).half().eval()
        self.model.generation_config = transformers.GenerationConfig(**_GENERATION)
        self._extractor = transformers.WhisperFeatureExtractor(_SHAPE["num_mel_bins"])

    def transcribe(self, samples: np.ndarray) -> list[list[int]]:
        """The tokens of each window."""
        features = self._features(list(samples.reshape(-1, _WINDOW_SECONDS * _RATE)))
        return self.model.generate(features, language="en", task="transcribe").tolist()

    @torch.inference_mode()
    def shortfalls(self, samples: np.ndarray, reply: list[int]) -> np.ndarray:
        """As `accuracy.forward_shortfalls`, for one window."""
        ids = torch.tensor([[_START, _ENGLISH, _TRANSCRIBE, _NO_TIMESTAMPS, *reply[:-1]]], device="cuda")
        logits = self.model(self._features([samples]), decoder_input_ids=ids).logits[0, 3:, :_END].float().cpu().numpy()
        return (logits.max(1) - logits[np.arange(len(reply)), reply]) / logits.std(1)

    def _features(self, windows: list[np.ndarray]) -> Any:
        features = self._extractor(windows, sampling_rate=_RATE, return_tensors="pt", device="cuda")
        return features["input_features"].to("cuda", torch.float16)


@cache
def prepare(setup: Setup) -> tuple[wn.Model, Peer, np.ndarray]:
    """Both models, and an hour of noise whose colour changes every minute."""
    peer, folder = Peer(), setup.checkpoints / "whisper-large-v3-turbo"
    peer.model.save_pretrained(folder)
    files = word_tokenizer.files(_VOCABULARY) | {
        "generation_config.json": json.dumps(_GENERATION),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    noise = np.random.default_rng(0).normal(0, 0.05, 60 * _RATE).astype(np.float32)
    samples = np.concatenate([noise + np.roll(noise, minute + 1) for minute in range(60)])
    return wn.load(folder, "cuda", "float16"), peer, samples


def check(transcription: wn.Transcription, peer: Peer, samples: np.ndarray) -> None:
    """Every window has all its tokens, and the first's and the last's are greedy under transformers."""
    replies = [word_tokenizer.token_ids(segment.text) for segment in transcription.segments]
    if {len(reply) for reply in replies} != {_TOKENS} or len(replies) * _WINDOW_SECONDS * _RATE < len(samples):
        raise accuracy.WrongAnswerError(f"{WARPNET} left out windows or tokens")
    for index in (0, -1):
        start, end, _ = transcription.segments[index]
        window = samples[round(start * _RATE) : round(end * _RATE)]
        accuracy.check_greedy(WARPNET, peer.shortfalls(window, replies[index]), limit=0.1)


def _measure(setup: Setup, seconds: int) -> Figures:
    model, peer, hour = prepare(setup)
    samples = hour[: seconds * _RATE]
    transcription = model.transcribe(samples, language="en")
    check(transcription, peer, samples)
    if {len(reply) for reply in peer.transcribe(samples)} != {_TOKENS}:
        raise accuracy.WrongAnswerError(f"{_PEER} did not write {_TOKENS} tokens for each window")
    ours = _best_seconds(partial(model.transcribe, samples, language="en"), 3)
    theirs = _best_seconds(partial(peer.transcribe, samples), 2)
    note = f"{seconds / ours:,.0f} times real time; {len(transcription.segments)} x {_TOKENS} tokens"
    return compare("ms", {WARPNET: 1000 * ours, _PEER: 1000 * theirs}, note)


def _best_seconds(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)
