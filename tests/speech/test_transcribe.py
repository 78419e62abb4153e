"""`Model.transcribe` on the tiny checkpoints: batches, long recordings, silence, settings and refusals."""

import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import warpnet as wn
from tests.speech import tiny
from tests.speech.tiny import sound
from warpnet.tasks.model import parts_of
from warpnet.tasks.speech.decoding import Decoder

SILENCE = np.zeros(16000, np.float32)
UNSTEADY = np.concatenate([sound(1), SILENCE[:8000]])  # so it gets its reply without a check for speech


def assert_holds_nothing(model):
    transcriber = parts_of(model).transcriber
    assert transcriber.hearing._is_idle() and transcriber.counters().held_pages == 0


def altered(tmp_path, config=None, generation=None, name="whisper", **options):
    return wn.load(tiny.write(name, tmp_path, config, generation), "cpu", **options)


def test_a_list_or_threads_give_what_single_calls_give(model):
    clips = [sound(0.3 + seed % 5, seed) for seed in range(11)]
    alone = [model.transcribe(clip) for clip in clips]
    assert len({each.text for each in alone}) > 5
    assert model.transcribe(clips) == alone and model.transcribe(iter(clips[:2])) == alone[:2]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.transcribe, clips)) == alone
    assert model.transcribe([]) == []
    assert_holds_nothing(model)


def test_a_long_recording_is_cut_at_pauses_into_windows_that_stand_alone(model):
    """Its language is that of the first sound."""
    parts = [np.concatenate([sound(1.68, seed), SILENCE[:5120]]) for seed in range(20)]
    whole = np.concatenate([SILENCE, SILENCE, *parts])
    found = model.transcribe(whole)
    assert found.duration == 42 and found.segments[0].start > 1.5 and len(found.segments) >= 20
    assert all(a.end <= b.start < b.end <= b.start + 2 for a, b in pairwise(found.segments))
    pieces = [whole[round(start * 16000) : round(end * 16000)] for start, end, _ in found.segments]
    assert model.transcribe(pieces[0]).language == found.language
    alone = model.transcribe(pieces, language=found.language)
    assert [each.text for each in alone] == [each.text for each in found.segments]
    assert model.transcribe(whole[: 9 * 16000], sequential=True) != model.transcribe(whole[: 9 * 16000])


@pytest.mark.parametrize("samples", [SILENCE, SILENCE + 0.02, sound(9) * 1e-4, sound(1)[:100], np.zeros(16000 * 99)])
def test_silence_gives_no_text(model, samples):
    assert model.transcribe(samples) == wn.Transcription("", None, [], len(samples) / 16000)
    assert model.transcribe(samples, language="Spanish").language == "es"


def test_replies_share_their_steps_although_some_windows_are_first_checked_for_speech(tmp_path):
    model = altered(tmp_path, generation={"suppress_tokens": [*range(97), *range(98, 500)]})
    hiss = np.random.default_rng(0).normal(0, 0.05, 32000).astype(np.float32)
    replies = model.transcribe([UNSTEADY, hiss], language="en", max_new_tokens=12)
    assert [reply.text for reply in replies] == ["a" * 12] * 2
    assert parts_of(model).transcriber.counters().steps < 2 * 12


def test_a_long_hiss_does_not_hold_up_the_other_replies(tmp_path, monkeypatch):
    model, rounds = altered(tmp_path), []
    transcriber = parts_of(model).transcriber
    run = transcriber._run_requests
    monkeypatch.setattr(transcriber, "_run_requests", lambda due, *rest: (rounds.append(len(due)), run(due, *rest)))
    no_speech = transcriber.settings.marks.no_timestamps - 1
    probe = Decoder._probe

    def hears_nothing(self):
        request = probe(self)
        request.on_end = lambda ended: (ended.top_logprobs[0].update({no_speech: 0.0}), self.on_end(ended))
        return request

    monkeypatch.setattr(Decoder, "_probe", hears_nothing)
    hiss = np.random.default_rng(0).normal(0, 0.05, 20 * 16000).astype(np.float32)
    assert model.transcribe([UNSTEADY, hiss], language="en", sequential=True)[1].text == ""
    assert rounds[:3] == [1, 1, 2]


def test_a_temperature_samples_and_repeats(model):
    hot = model.transcribe(sound(1), temperature=1)
    assert hot == model.transcribe(sound(1), temperature=1) != model.transcribe(sound(1))
    assert len(model.transcribe(sound(1), max_new_tokens=3).text) <= 3


def test_a_reply_that_never_ends_is_tried_again_and_then_warned_of(tmp_path):
    model = altered(tmp_path, generation={"suppress_tokens": [*range(97), *range(98, 500)]}, name="whisper-awkward")
    with pytest.warns(wn.WarpNetWarning, match="input 0 gave more text from 0 s on"):
        assert model.transcribe(sound(1), max_new_tokens=500).text == "a" * 78
    counted = parts_of(model).transcriber.counters().prompt_tokens
    assert counted == 1 + 2 + 6  # a check for speech, a first try, and six with timestamps


def test_few_slots_serve_many_callers(tmp_path):
    clips = [sound(3, seed) for seed in range(4)]
    model = altered(tmp_path, max_memory="6MB")
    assert parts_of(model).transcriber.hearing.pool.shape[0] < 4
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(model.transcribe, [clips] * 3)) == [altered(tmp_path / "free").transcribe(clips)] * 3
    with pytest.raises(wn.OutOfMemoryError, match="max_memory"):
        altered(tmp_path / "small", max_memory="3MB")


def test_an_interrupt_leaves_the_model_usable(model, monkeypatch):
    expected = model.transcribe(sound(1))

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("warpnet.tasks.speech.transcriber.require_finished", interrupt)
        model.transcribe(sound(30))
    assert model.transcribe(sound(1)) == expected
    assert_holds_nothing(model)


def test_the_bar_counts_seconds(model, capsys):
    model.transcribe([sound(9.5), SILENCE], progress=True)
    assert "10/10" in capsys.readouterr().err


def test_it_pickles_and_profiles(tmp_path):
    model = altered(tmp_path)
    with wn.profile() as report:
        found = model.transcribe(sound(1), max_new_tokens=2)
    assert pickle.loads(pickle.dumps(model)).transcribe(sound(1), max_new_tokens=2) == found
    assert [part.kind for part in report.passes][:1] == ["audio encoder"]
    assert all(name in str(report) for name in ("log-mel", "cross-attention", "transcript rules"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"language": "klingon"}, "does not know the language 'klingon'; it knows en, es, ja"),
        ({"language": 3}, "language must be a code"),
        ({"translate": "yes"}, "translate must be True or False"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"prompt": "a" * 10**6}, "prompt has over 39 tokens"),
        ({"prompt": "<|translate|>"}, "prompt must be plain text"),
    ],
)
def test_a_bad_option_is_refused(model, options, words):
    with pytest.raises(wn.InputError, match=words):
        model.transcribe(sound(1), **options)


def test_a_model_refuses_what_it_is_not_for(model, tmp_path):
    for call in (model.embed, model.forward, model.embed_tokens, model.generate, model.classify):
        with pytest.raises(wn.UnsupportedError, match="transcribe"):
            call("talk.wav")
    with pytest.raises(wn.UnsupportedError, match="not a speech model"):
        wn.load(tiny.ANSWERS.parents[1] / "data/tiny/bert", "cpu").transcribe(sound(1))
    for option in ({"quantize": "fp8"}, {"speculate": "ngram"}, {"cache_dtype": "fp8"}):
        with pytest.raises(wn.UnsupportedError, match=r"unquantised|speculate|cache_dtype"):
            altered(tmp_path, **option)
    english = altered(tmp_path, name="whisper-awkward")
    for option in ({"translate": True}, {"language": "es"}):
        with pytest.raises(wn.InputError, match=r"English|knows en"):
            english.transcribe(sound(1), **option)


def test_damaged_weights_name_the_input(tmp_path):
    weights = load_file(path := tiny.write("whisper", tmp_path) / "model.safetensors")
    weights["model.encoder.conv1.bias"][0] = np.nan
    save_file(weights, path)
    with pytest.raises(wn.NumericError, match="input 1 could not be transcribed"):
        wn.load(tmp_path, "cpu").transcribe([SILENCE, sound(1)], timestamps=True, language="en")


@pytest.mark.parametrize(
    "saved", [{"language": "japanese"}, {"forced_decoder_ids": [[1, tiny.SPECIAL["<|ja|>"]]]}, {"language": "<|ja|>"}]
)
def test_a_checkpoints_own_language_is_the_default(tmp_path, saved):
    model = altered(tmp_path, generation=saved)
    assert [model.transcribe(sound(1), language=asked).language for asked in (None, "en")] == ["ja", "en"]


def test_an_old_checkpoint_takes_its_special_tokens_from_the_tokenizer(tmp_path):
    lacking = dict.fromkeys(("lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        old, new = altered(tmp_path / "old", generation=lacking), altered(tmp_path / "new")
    assert old.transcribe(sound(3), prompt="Ana") == new.transcribe(sound(3), prompt="Ana")


def test_settings_that_would_change_the_text_are_refused_or_warned_of(tmp_path):
    for saved in ({"num_beams": 5}, {"task": "translate"}):
        with pytest.warns(wn.WarpNetWarning, match=r"num_beams|translate=True"):
            altered(tmp_path, generation=saved)
    with pytest.raises(wn.UnsupportedError, match="architectures"):
        altered(tmp_path, {"architectures": ["WhisperForAudioClassification"]})
    (tmp_path / "config.json").write_text((tiny.write("whisper", tmp_path / "b") / "config.json").read_text())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"hop_length": 128}))
    with pytest.raises(wn.UnsupportedError, match="hop_length"):
        wn.load(tmp_path, "cpu")


def test_subtitles():
    found = wn.Transcription("", "en", [wn.Segment(0, 1.5, "a <b> & c"), wn.Segment(3661.007, 3662, "d\n\ne")], 3662)
    assert found.to_srt() == "1\n00:00:00,000 --> 00:00:01,500\na <b> & c\n\n2\n01:01:01,007 --> 01:01:02,000\nd e\n\n"
    cues = "00:00:00.000 --> 00:00:01.500\na &lt;b&gt; &amp; c\n\n01:01:01.007 --> 01:01:02.000\nd e\n\n"
    assert found.to_vtt() == f"WEBVTT\n\n{cues}"


def test_an_adapter_gives_what_its_merged_weights_give(tmp_path):
    weights = load_file(path := tiny.write("whisper", tmp_path / "merged") / "model.safetensors")
    random, update = np.random.default_rng(0), {}
    for layer in ("encoder.layers.0.self_attn.q", "decoder.layers.1.encoder_attn.v"):
        a, b = (random.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, 128), (128, 2)))
        update |= {f"base_model.model.model.{layer}_proj.lora_{name}.weight": x for name, x in (("A", a), ("B", b))}
        weights[f"model.{layer}_proj.weight"] += b @ a
    save_file(weights, path)
    (adapter := tmp_path / "adapter").mkdir()
    save_file(update, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    models = altered(tmp_path / "base", adapter=adapter), wn.load(path.parent, "cpu"), altered(tmp_path / "plain")
    adapted, merged, plain = (each.transcribe(sound(3)) for each in models)
    assert adapted == merged != plain
