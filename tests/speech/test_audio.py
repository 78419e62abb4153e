"""Audio files as people have them, whole and damaged."""

import io
import re
import sys
import tracemalloc
from functools import cache, partial

import numpy as np
import pytest

import warpnet as wn
from tests.speech import files
from warpnet.tasks.media.audio import Audio
from warpnet.tasks.speech.stretches import Tape, is_steady, stretches

av = pytest.importorskip("av")

SECONDS = 4


def tone(rate, *loudness):
    """440 Hz on each channel, with a little noise so that no codec can make the file tiny."""
    wave = np.sin(2 * np.pi * 440 * np.arange(SECONDS * rate) / rate)
    return np.outer(loudness, wave) + np.random.default_rng(0).normal(0, 1e-3, len(wave))


@cache
def stereo(suffix):
    return files.encoded(suffix, tone(48000, 0.4, 0.2), metadata={"title": "caféé"})


def samples_of(source):
    return np.concatenate(list(Audio(source, 0).blocks()))


def assert_is_the_tone(samples, loudness=0.3):
    """A lossy codec changes the loudness by up to 5%, and may add a frame at either end."""
    assert samples.dtype == np.float32 and len(samples) == pytest.approx(SECONDS * 16000, abs=1200)
    assert np.abs(np.fft.rfft(samples, SECONDS * 16000)).argmax() == 440 * SECONDS
    assert samples.std() * np.sqrt(2) == pytest.approx(loudness, rel=0.06)


@pytest.mark.parametrize("suffix", files.FORMATS)
def test_each_format_gives_the_mean_of_its_channels_at_16_khz(suffix, tmp_path):
    path = tmp_path / "http:música 1.txt"  # neither the name nor its suffix counts
    path.write_bytes(stereo(suffix))
    assert_is_the_tone(samples := samples_of(path))
    for source in (str(path), stereo(suffix), bytearray(stereo(suffix)), io.BytesIO(stereo(suffix))):
        np.testing.assert_array_equal(samples_of(source), samples)


@pytest.mark.parametrize(("rate", "loudness"), [(8000, [0.3]), (44100, [0.6, 0]), (96000, [0.3] * 6)])
def test_any_rate_and_channels(rate, loudness):
    assert_is_the_tone(samples_of(files.encoded("flac", tone(rate, *loudness), rate)))


def test_16_khz_samples_are_exact_and_sound_above_8_khz_does_not_fold_down():
    wave = tone(16000, 0.3)[0]
    np.testing.assert_array_equal(samples_of(files.wav(wave)), np.round(wave * 32767) / 32768)
    high = 0.5 * np.sin(2 * np.pi * 11000 * np.arange(48000) / 48000)
    assert samples_of(files.encoded("wav", high[None]))[100:-100].std() < 1e-3


def piped(size):
    data = files.wav(tone(16000, 0.3)[0])
    return data[:4] + size + data[8:40] + size + data[44:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: files.encoded("webm", tone(48000, 0.3), options={"live": "1"}),  # as a browser records it
        lambda: files.encoded("m4a", tone(48000, 0.3), options={"movflags": "frag_keyframe+empty_moov"}),
        lambda: files.encoded("mp3", tone(48000, 0.3), options={"write_xing": "0"}),
        lambda: stereo("mp3") + b"APETAGEX" + np.random.default_rng(0).bytes(300),
        lambda: stereo("mp3") + bytes(2000),
        lambda: stereo("ogg") + bytes(2000),
        lambda: files.encoded("ogg", tone(48000, 0.3), start=100),  # a piece of a broadcast
        lambda: files.encoded("webm", tone(48000, 0.3), start=100),
        lambda: files.encoded("wav", tone(48000, 0.3), options={"rf64": "always"}),
        *(partial(stereo, suffix) for suffix in files.RARE_FORMATS),
        lambda: stereo("flac") + b"TAG" + bytes(125),
        lambda: stereo("wav").replace("éé".encode(), b"\xe9" * 4),
        lambda: piped(b"\xff\xff\xff\xff"),
        lambda: piped(b"\0\xf0\xff\x7f"),
        lambda: piped(bytes(4)),
    ],
)
def test_files_as_programs_really_write_them(make):
    assert_is_the_tone(samples_of(make()))


def test_joined_files_may_change_their_rate():
    joined = samples_of(stereo("mp3") + files.encoded("mp3", tone(22050, 0.3), 22050))
    assert len(joined) == pytest.approx(2 * SECONDS * 16000, abs=3200)


def test_a_gap_in_the_clock_is_silence():
    file = io.BytesIO()
    with av.open(io.BytesIO(stereo("webm"))) as source, av.open(file, "w", "webm") as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and not 1 < packet.pts * packet.time_base < 3:
                packet.stream = stream
                output.mux(packet)
    seconds = samples_of(file.getvalue())[:63000].reshape(-1, 1000).std(1) > 0.1
    assert seconds[:15].all() and not seconds[17:47].any() and seconds[50:].all()


@pytest.mark.parametrize("suffix", files.FORMATS)
def test_a_damaged_file_is_refused_by_name(suffix, tmp_path):
    data, path = stereo(suffix), tmp_path / f"talk.{suffix}"
    middle = len(data) // 2
    garbled = data[:middle] + np.random.default_rng(1).bytes(len(data) // 16) + data[middle + len(data) // 16 :]
    for damaged in (data[:middle], data[:60], *([] if suffix == "wav" else [garbled])):  # any bytes are samples
        path.write_bytes(damaged)
        with pytest.raises(wn.InputError, match=re.escape(f"input 0 ({path}) is damaged")):
            samples_of(path)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg", "m4a", "webm"])
@pytest.mark.parametrize("end", [0.6, 1])
def test_an_unfinished_download_is_refused(suffix, end):
    """Such a file has its whole size, and zeros where the data has not arrived."""
    data = np.frombuffer(files.encoded(suffix, np.tile(tone(48000, 0.3), 3)), np.uint8).copy()
    data[len(data) // 3 : int(len(data) * end)] = 0
    with pytest.raises(wn.InputError, match="is damaged"):
        samples_of(data.tobytes())


def test_every_uncompressed_format_that_states_its_size_is_held_to_it():
    rf64 = files.encoded("wav", tone(48000, 0.3), options={"rf64": "always"})
    for data in (rf64, *map(stereo, ("aiff", "au", "w64"))):
        with pytest.raises(wn.InputError, match="cut short"):
            samples_of(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (b"", wn.InputError, "is empty"),
        (files.wav([]), wn.InputError, "has no samples"),
        (b"Dear diary\n" * 99, wn.InputError, "is not an audio file"),
        ("no such file.wav", wn.MissingFileError, r"\(no such file.wav\) does not exist"),
        (".", wn.InputError, "cannot be read"),
        (io.StringIO("x"), wn.InputTypeError, "text file"),
        (np.zeros(0, np.float32), wn.InputError, "has no samples"),
        (np.zeros((2, 99), np.float32), wn.InputError, r"shape \(2, 99\)"),
        (np.zeros(99, np.int16), wn.InputTypeError, "int16 samples"),
        (np.array([0, np.nan]), wn.InputError, "not finite"),
        (np.full(99, 3000.0), wn.InputError, "far too large"),
        ({"array": np.zeros(9)}, wn.InputTypeError, "not a path"),
        (None, wn.InputTypeError, "is None"),
    ],
)
def test_what_is_not_audio_is_refused(source, error, words):
    with pytest.raises(error, match=words):
        samples_of(source)


def test_a_file_of_floats_must_be_in_range_too():
    for loudness in (3000, 3000), (np.inf, -np.inf):
        with pytest.raises(wn.InputError, match="not finite, or far too large"):
            samples_of(files.encoded("w64", np.outer(loudness, np.ones(999)), 16000))


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(stereo("wav"))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(wn.InputError, match="not an audio file"):
        samples_of("list.wav")


def test_without_the_extra_a_file_names_it_and_samples_still_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(wn.UnsupportedError, match=r"\[audio\]"):
        samples_of(files.wav([0.1]))
    assert samples_of([0.5, 0.25]).tolist() == [0.5, 0.25]


@pytest.mark.parametrize("slope", [0.5, 1])
def test_pink_and_brown_noise_are_steady_until_a_sound_as_loud_joins_them(slope):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=160_000))
    noise = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(160_000, 1 / 16000), 20) ** slope).astype(np.float32)
    assert is_steady(noise) and not is_steady(noise[:8000])
    noise[80_000:88_000] += noise[:8000]
    assert not is_steady(noise)


def test_a_long_file_is_cut_at_its_pauses_in_bounded_memory(tmp_path):
    phrase = np.concatenate([np.random.default_rng(0).normal(0, 0.1, 56000), np.zeros(8000)])
    (path := tmp_path / "long.wav").write_bytes(files.wav(np.tile(phrase, 150)))  # 38 MB of float32
    tracemalloc.start()
    cuts = [
        (tape.position, len(tape.peek(1 << 30))) for tape in stretches(Tape(Audio(path, 0).blocks()), 480_000, None)
    ]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    starts, lengths = np.array(cuts).T
    assert peak < 20e6 and lengths.max() <= 480_000 and lengths.cumsum().tolist() == [*starts[1:], 150 * 64000]
    assert (starts[1:] % 64000 > 57000).all()
