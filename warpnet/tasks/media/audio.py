"""Audio as people have it, read a block at a time as 16 kHz mono samples."""

import io
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import SAMPLE_RATE
from warpnet.errors import InputError, InputTypeError, MissingFileError, UnsupportedError, WarpNetError
from warpnet.tasks.faults import blame

if TYPE_CHECKING:
    from warpnet.tasks.media.audio_file import AudioFile

_EXPECTED = f"a path, a file's bytes, an open binary file, or float samples at {SAMPLE_RATE:,} Hz"
_LOUDEST = 10.0  # no recording's root mean square is this far beyond full scale
_BLOCK_SAMPLES = 150 * SAMPLE_RATE  # of an array, which are checked while earlier ones are transcribed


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
    """Input `index` of a call. Making it checks all that can be checked without reading the samples."""

    def __init__(self, source: Any, index: int) -> None:
        self._source, self.index = source, index
        self.name = f"({os.fspath(source)}) " if isinstance(source, str | os.PathLike) else ""
        """Its path in brackets, and a space; or nothing."""
        self._samples: Array | None = None
        self.seconds: float | None
        """Its length, if it states one."""
        if _is_file(source):
            with self._opened() as file:
                self.seconds = file.seconds
        else:
            self._samples = self._checked(source)
            self.seconds = len(self._samples) / SAMPLE_RATE

    def blocks(self) -> Generator[Array, None, None]:
        """The samples, with the channels averaged."""
        if (samples := self._samples) is None:
            with self._opened() as file:
                yield from map(self._in_range, file.blocks())
        else:
            yield from (
                self._in_range(samples[at : at + _BLOCK_SAMPLES]) for at in range(0, len(samples), _BLOCK_SAMPLES)
            )

    def error(self, kind: type[WarpNetError], reason: str) -> WarpNetError:
        """An error that names this input."""
        return blame(kind, self.index, self.name + reason)

    def _in_range(self, samples: Array) -> Array:
        with np.errstate(all="ignore"):
            block = np.ascontiguousarray(samples, np.float32)
            energy = np.einsum("i,i", block, block)
        if not energy <= len(block) * _LOUDEST**2:
            raise self.error(InputError, "has samples that are not finite, or far too large; scale them to -1 to 1")
        return block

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
        return samples

    @contextmanager
    def _opened(self) -> Iterator["AudioFile"]:
        """Python opens the file, so that FFmpeg never takes a name for an address."""
        try:
            from av import FFmpegError

            from warpnet.tasks.media.audio_file import AudioFile, DamageError
        except ModuleNotFoundError:
            raise UnsupportedError("audio files need PyAV; in WarpNet's folder, run: pip install '.[audio]'") from None
        file = self._source
        try:
            with ExitStack() as stack:
                if isinstance(file, str | os.PathLike):
                    file = stack.enter_context(open(os.path.expanduser(file), "rb"))
                elif not hasattr(file, "read"):
                    file = io.BytesIO(file)
                if isinstance(file, io.TextIOBase) or not file.seekable():
                    raise self.error(InputTypeError, "is a pipe or a text file; give a binary file, or its bytes")
                yield stack.enter_context(closing(AudioFile(file)))
        except WarpNetError:
            raise
        except DamageError as error:
            raise self.error(InputError, str(error)) from None
        except FFmpegError as error:
            raise self.error(
                InputError, f"is damaged, or is not an audio file of a known format ({error.strerror})"
            ) from None
        except FileNotFoundError:
            raise self.error(MissingFileError, "does not exist") from None
        except (OSError, ValueError) as error:  # the second for a closed file
            raise self.error(InputError, f"cannot be read ({getattr(error, 'strerror', None) or error})") from None
