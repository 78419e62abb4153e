"""Stores what transformers makes of the tiny checkpoints. It needs torch: `python -m tests.speech.make_answers`."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.speech import tiny


def transcribe(model, extractor, tokenizer, samples, language=None, translate=False, timestamps=False, prompt=None):
    long = len(samples) > extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if long else {}
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole)
    options = {"return_timestamps": timestamps or long, "return_segments": True}
    if model.generation_config.is_multilingual:
        if language is None:
            token = model.detect_language(inputs["input_features"], num_segment_frames=extractor.nb_max_frames)
            language = tokenizer.convert_ids_to_tokens(token.item()).strip("<|>")
        options |= {"language": language, "task": "translate" if translate else "transcribe"}
    if prompt:
        options["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    # Without timestamps a trained model writes none, but a random one does, and transformers would then seek to them.
    options["force_unique_generate_call"] = not options["return_timestamps"]
    out = model.generate(**inputs, **options)

    def text(tokens):
        return bytes(token for token in tokens.tolist() if token < tiny.END).decode()

    if not options["return_timestamps"]:
        tokens = (out if isinstance(out, torch.Tensor) else out["sequences"])[0]
        return {"language": language or "en", "text": text(tokens[tokens.tolist().index(tiny.START) :]).strip()}
    segments = [[float(each["start"]), float(each["end"]), text(each["tokens"])] for each in out["segments"][0]]
    if not long:  # transformers goes on to decode windows of nothing but padding
        segments = [each for each in segments if each[0] < len(samples) / 16000]
    return {
        "language": language or "en",
        "text": "".join(words for *_, words in segments if words.strip()).strip(),
        "segments": [
            [round(start, 2), round(end, 2), words.strip()] for start, end, words in segments if words.strip()
        ],
    }


def answers(name, folder):
    tiny.write(name, folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    features = extractor(tiny.sound(1.5), sampling_rate=16000, return_tensors="pt")["input_features"]
    logits = model(features, decoder_input_ids=torch.tensor([tiny.SCORED[:-1]])).logits[0]
    scores = logits.log_softmax(-1)[range(len(logits)), tiny.SCORED[1:]]
    calls = enumerate(tiny.CALLS[name])
    return {
        "logprobs": [round(score, 5) for score in scores.tolist()],
        "calls": [transcribe(model, extractor, tokenizer, tiny.sound(s, seed), **own) for seed, (s, own) in calls],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, torch.no_grad():
        stored = {name: answers(name, Path(root, name)) for name in tiny.SHAPES}
    tiny.ANSWERS.write_text(json.dumps(stored) + "\n")
