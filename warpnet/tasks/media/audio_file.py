"""Decodes an audio file with PyAV. FFmpeg passes over most damage, so this also looks for what is missing."""

import os
from collections.abc import Iterator
from itertools import chain, groupby
from typing import IO, Any

import av
import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import SAMPLE_RATE

# FFmpeg also reads playlists, which would let an upload name other files and addresses.
_OPTIONS = {"format_whitelist": "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,mov,matroska,asf,amr,avi,mpegts,mpeg,flv"}
_BLOCK_SAMPLES = 5 * SAMPLE_RATE
_SLACK_SECONDS = 0.08  # what a codec's padding and a container's clock may add to a stated length
_SHORTEST_GAP, _LONGEST_GAP = 0.25, 3600  # seconds
_TAGS, _PADDING = (b"ID3", b"TAG", b"LYRICS"), bytes(4)  # which MP3 and FLAC files have among or after frames
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV that was written to a pipe claims about 2 or 4 GB
_OGG_PAGE_BYTES = 65307  # at most


class DamageError(Exception):
    """Its message follows the file's name."""


class AudioFile:
    """The best audio stream of a seekable file. Close it after use."""

    def __init__(self, file: IO[bytes]) -> None:
        self._size = file.seek(0, os.SEEK_END)
        if not self._size:
            raise DamageError("is empty")
        if _is_cut_short(file, self._size):
            raise DamageError("is damaged: it has been cut short")
        file.seek(0)
        self._container: Any
        try:
            self._container = av.open(file, "r", options=_OPTIONS)
        except UnicodeDecodeError:  # older versions of PyAV mind a title that is not UTF-8
            file.seek(0)
            self._container = av.open(file, "r", options=_OPTIONS, metadata_errors="ignore")  # type: ignore
        self._stream, self._kind = self._container.streams.best("audio"), self._container.format.name.split(",")[0]
        if self._stream is None or self._stream.codec_context is None:
            self.close()
            raise DamageError("has no audio that can be decoded")
        self.seconds: float | None = self._container.duration and self._container.duration / av.time_base
        """Its length, if it states one."""

    def close(self) -> None:
        """The file itself stays open."""
        self._container.close()

    def blocks(self) -> Iterator[Array]:
        """The samples at 16 kHz, with the channels averaged."""
        count, promised = 0, self._promised_seconds()
        for block in _resampled(self._frames()):
            if not np.isfinite(block).all():
                raise DamageError("is damaged: it has samples that are not numbers")
            count += len(block)
            yield block
        if not count:
            raise DamageError("has no samples")
        if (seconds := count / SAMPLE_RATE) < promised:
            raise DamageError(f"is damaged: only {seconds:,.1f} s of its {self.seconds:,.1f} s can be read")

    def _promised_seconds(self) -> float:
        """The least that a whole file holds; 0 where its length is an estimate, or may be that of a video."""
        stream, seconds = self._stream, self.seconds or 0
        if self._kind == "mp3":  # an estimate is made from the size, and so never needs more bytes than there are
            return seconds - _SLACK_SECONDS if seconds * (stream.codec_context.bit_rate or 0) / 8 > self._size else 0
        if len(self._container.streams.audio) > 1 or (self._container.streams.video and not stream.duration):
            return 0
        if stream.duration:
            seconds = float(stream.duration * stream.time_base)
        if self._kind in ("mov", "matroska"):  # whose short gaps are not filled
            return seconds - max(_SHORTEST_GAP, seconds / 100)
        return seconds - _SLACK_SECONDS if self._kind in ("flac", "ogg") else 0

    def _frames(self) -> Iterator[Any]:
        """Frames, and between them the seconds of any gap in a clock, as a muted microphone or a video has."""
        clocked = self._kind in ("mov", "matroska")
        due, tagged = (self._container.start_time or 0) / av.time_base, False
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                data = bytes(packet)
                tagged = tagged or data.startswith(_PADDING) or any(tag in data for tag in _TAGS)
                if not (tagged and self._kind in ("mp3", "flac")):
                    raise
                continue
            for frame in frames:
                if clocked and frame.time is not None and (gap := frame.time - due) >= _SHORTEST_GAP:
                    if gap > _LONGEST_GAP:
                        raise DamageError(f"is damaged: its clock jumps by {gap:,.0f} s")
                    due += gap
                    yield gap
                due += frame.samples / frame.sample_rate
                yield frame


def _resampled(frames: Iterator[Any]) -> Iterator[Array]:
    """Files that were joined may change their rate or their channels on the way."""

    def form(frame: Any) -> object:
        return None if isinstance(frame, float) else (frame.format.name, frame.layout.name, frame.sample_rate)

    for kind, run in groupby(frames, form):
        if kind is None:
            whole, rest = divmod(round(sum(run) * SAMPLE_RATE), _BLOCK_SAMPLES)
            yield from (np.zeros(count, np.float32) for count in [_BLOCK_SAMPLES] * whole + [rest])
            continue
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE, frame_size=_BLOCK_SAMPLES)
        for frame in chain(run, [None]):
            yield from (block.to_ndarray().mean(0) for block in resampler.resample(frame))


def _is_cut_short(file: IO[bytes], size: int) -> bool:
    """For WAV and Ogg, whose lengths FFmpeg takes from whatever is there."""
    file.seek(0)
    head = file.read(8)
    if head.startswith(b"RIFF"):  # some programs count the header's own bytes too
        return size + 64 < int.from_bytes(head[4:], "little") < _UNKNOWN_SIZE
    if not head.startswith(b"OggS"):
        return False
    file.seek(max(size - _OGG_PAGE_BYTES, 0))
    page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
