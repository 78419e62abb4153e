"""Audio files of every kind, written by PyAV or by the standard library."""

import io
import wave

import numpy as np

# By suffix: the container and the codec.
FORMATS = {
    "wav": ("wav", "pcm_s24le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}
RARE_FORMATS = {
    "aiff": ("aiff", "pcm_s16be"),
    "au": ("au", "pcm_s16be"),
    "w64": ("w64", "pcm_f32le"),
    "wv": ("wv", "wavpack"),
    "ac3": ("ac3", "ac3"),
}


def encoded(suffix, channels, rate=48000, options=None, metadata=None, start=0):
    """The bytes of a file of float `[channels, samples]`, whose clock begins at `start` seconds."""
    import av

    (container, codec), file = (FORMATS | RARE_FORMATS)[suffix], io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file, "w", container, options=options) as output:
        output.metadata.update(metadata or {})
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, start * rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav(samples):
    """The bytes of a 16-bit mono file at 16 kHz."""
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, 16000, 0, "NONE", ""))
        output.writeframes(np.round(np.multiply(samples, 32767)).astype("<i2").tobytes())
    return file.getvalue()
