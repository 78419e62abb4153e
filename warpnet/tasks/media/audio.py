"""Audio as people have it, read a block at a time as 16 kHz mono samples."""

import io
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from typing import Any

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import SAMPLE_RATE
from warpnet.errors import InputError, InputTypeError, MissingFileError, UnsupportedError, WarpNetError
from warpnet.tasks.faults import blame

_EXPECTED = f"a path, a file's bytes, an open binary file, or float samples at {SAMPLE_RATE:,} Hz"
# FFmpeg also reads playlists, which would let an upload name other files and addresses.
_OPTIONS = {"format_whitelist": "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,mov,matroska,asf,amr,avi,mpegts,mpeg,flv"}
_LOUDEST = 10.0  # no recording's root mean square is this far beyond full scale
_BLOCK_SAMPLES = 5 * SAMPLE_RATE


def is_one_recording(audio: object) -> bool:
    """Whether `audio` is a single input, and not a collection of them."""
    if isinstance(audio, list | tuple):
        return bool(audio) and isinstance(audio[0], float)
    if hasattr(audio, "__array__"):
        return np.asarray(audio).dtype.kind not in "OUT"  # a column of paths or of bytes
    return _is_file(audio) or isinstance(audio, Mapping) or not isinstance(audio, Iterable)


def _is_file(audio: object) -> bool:
    return isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "read")


class Audio:
    """Input `index` of a call. Making it checks all that can be checked without decoding."""

    def __init__(self, source: Any, index: int) -> None:
        self._source, self.index = source, index
        self.name = f"({os.fspath(source)}) " if isinstance(source, str | os.PathLike) else ""
        """Its path in brackets, and a space; or nothing."""
        self._samples: Array | None = None
        self.seconds: float | None
        """Its length, if it states one."""
        if _is_file(source):
            with self._opened() as (container, _):
                self.seconds = container.duration and container.duration / 1e6
        else:
            self._samples = self._checked(source)
            self.seconds = len(self._samples) / SAMPLE_RATE

    def blocks(self) -> Generator[Array, None, None]:
        """The samples, with the channels averaged."""
        if self._samples is not None:
            yield self._samples
            return
        count = 0
        with self._opened() as (container, stream):
            for block in _resampled(self._frames(container, stream)):
                if not np.isfinite(block).all():
                    raise self.error(InputError, "is damaged: it has samples that are not numbers")
                count += len(block)
                yield block
        if not count:
            raise self.error(InputError, "has no samples")

    def error(self, kind: type[WarpNetError], reason: str) -> WarpNetError:
        """An error that names this input."""
        return blame(kind, self.index, self.name + reason)

    def _checked(self, source: Any) -> Array:
        samples = np.asarray(source) if is_one_recording(source) else np.array(None)
        if samples.dtype.kind not in "fiu":
            raise self.error(InputTypeError, f"is {source!r:.60}, not {_EXPECTED}")
        if samples.dtype.kind != "f":
            raise self.error(InputTypeError, f"has {samples.dtype} samples; scale them to floats from -1 to 1")
        if samples.ndim != 1:
            raise self.error(InputError, f"has shape {samples.shape}; give one channel, or a list of recordings")
        if not len(samples):
            raise self.error(InputError, "has no samples")
        with np.errstate(all="ignore"):
            samples = np.ascontiguousarray(samples, np.float32)
            power = np.dot(samples, samples) / len(samples)
        if not power <= _LOUDEST**2:
            raise self.error(InputError, "has samples that are not finite, or far too large; scale them to -1 to 1")
        return samples

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for packet in container.demux(stream):
            yield from packet.decode()

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        """The file and its audio stream. Python opens it, so that FFmpeg never takes a name for an address."""
        try:
            import av
        except ImportError:
            raise UnsupportedError("reading audio files needs PyAV: pip install 'warpnet[audio]'") from None
        source, file = self._source, self._source
        try:
            with ExitStack() as stack:
                if isinstance(source, str | os.PathLike):
                    file = stack.enter_context(open(os.path.expanduser(source), "rb"))
                elif not hasattr(source, "read"):
                    file = io.BytesIO(source)
                if isinstance(file, io.TextIOBase) or not file.seekable():
                    raise self.error(InputTypeError, "is a pipe or a text file; give a binary file, or its bytes")
                if not file.seek(0, os.SEEK_END):
                    raise self.error(InputError, "is empty")
                file.seek(0)
                container = stack.enter_context(av.open(file, "r", options=_OPTIONS))
                stream = container.streams.best("audio")
                if stream is None or stream.codec_context is None:
                    raise self.error(InputError, "has no audio that can be decoded")
                yield container, stream
        except WarpNetError:
            raise
        except av.FFmpegError as error:
            raise self.error(InputError, f"is damaged, or is not an audio file: {error.strerror}") from None
        except FileNotFoundError:
            raise self.error(MissingFileError, "does not exist") from None
        except OSError as error:
            raise self.error(InputError, f"cannot be read: {error.strerror}") from None


def _resampled(frames: Iterator[Any]) -> Iterator[Array]:
    """Files that were joined may change their rate or channels on the way."""
    import av

    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE, frame_size=_BLOCK_SAMPLES)
        for frame in chain(run, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().mean(0)
