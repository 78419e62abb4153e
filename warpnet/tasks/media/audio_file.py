"""Decodes an audio file with PyAV. FFmpeg passes over most damage, so this also looks for what is missing."""

import os
import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import IO, Any, Literal

import av
import numpy as np

from warpnet.core.dtypes import Array
from warpnet.core.ops.speech import SAMPLE_RATE

# FFmpeg also reads playlists, which would let an upload name other files and addresses.
_FORMATS = "wav,w64,aiff,caf,au,nistsphere,flac,wv,ape,mp3,aac,ac3,eac3,ogg,mov,matroska,asf,amr,avi,mpegts,mpeg,flv"
_OPTIONS = {"format_whitelist": _FORMATS}
_BLOCK_SAMPLES = 5 * SAMPLE_RATE
_SLACK_SECONDS = 0.08  # what a codec's padding and a container's clock may add to a stated length
_SHORTEST_GAP, _LONGEST_GAP = 0.25, 3600  # seconds
_TAGS, _PADDING = (b"ID3", b"TAG", b"LYRICS"), bytes(4)  # which MP3 and FLAC files have among or after frames
_MOST_FRAMING_BYTES = 256  # between two packets of a Matroska file that has one stream
_OGG_PAGE_BYTES, _OGG_LAST_PAGE = 65307, 4  # the largest size, and a flag
# Where the header's flags are odd, a count of frames follows.
_XING_FRAMES = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\11\13\15\17](....)", re.DOTALL)
# By a file's first bytes, where it states its size: WAV, its two forms for large files, AIFF and Sun's AU.
_SIZE_FIELDS: dict[bytes, tuple[slice, Literal["little", "big"]]] = {
    b"RIFF": (slice(4, 8), "little"),
    b"RF64": (slice(20, 28), "little"),
    b"riff": (slice(16, 24), "little"),
    b"FORM": (slice(4, 8), "big"),
    b".snd": (slice(8, 12), "big"),
}


class DamageError(Exception):
    """Its message follows the file's name."""


class AudioFile:
    """The best audio stream of a seekable file. Close it after use."""

    def __init__(self, file: IO[bytes]) -> None:
        if not (size := file.seek(0, os.SEEK_END)):
            raise DamageError("is empty")
        if _is_cut_short(file, size):
            raise DamageError("is damaged: it has been cut short")
        self._mp3_frames = _stated_mp3_frames(file)
        file.seek(0)
        self._container: Any
        try:
            self._container = av.open(file, "r", options=_OPTIONS)
        except UnicodeDecodeError:  # older versions of PyAV mind a title that is not UTF-8
            file.seek(0)
            self._container = av.open(file, "r", options=_OPTIONS, metadata_errors="ignore")
        self._stream, self._kind = self._container.streams.best("audio"), self._container.format.name.split(",")[0]
        if self._stream is None or self._stream.codec_context is None:
            self.close()
            raise DamageError("has no audio that can be decoded")
        self._start: float = (self._container.start_time or 0) / av.time_base
        self.seconds = self._from_start((self._container.duration or 0) / av.time_base) or None
        """Its length, if it states one."""

    def close(self) -> None:
        """The file itself stays open."""
        self._container.close()

    def blocks(self) -> Iterator[Array]:
        """The samples at 16 kHz, with the channels averaged."""
        count, promised = 0, self._promised_seconds()
        for block in _resampled(self._frames()):
            count += len(block)
            yield block
        if not count:
            raise DamageError("has no samples")
        if (seconds := count / SAMPLE_RATE) < promised:
            raise DamageError(f"is damaged: only {seconds:,.1f} s of its {self.seconds or promised:,.1f} s can be read")

    def _from_start(self, duration: float) -> float:
        """A piece of a broadcast starts its clock late, and in these formats may give its end as its duration."""
        return duration - self._start if self._kind in ("ogg", "matroska") and duration > self._start else duration

    def _promised_seconds(self) -> float:
        """The least that a whole file holds; 0 where its length is an estimate, or may be that of a video."""
        stream, seconds = self._stream, self.seconds or 0
        if self._kind == "mp3" and (rate := stream.codec_context.sample_rate):
            return float((self._mp3_frames - 4) * (1152 if rate >= 32000 else 576) / rate)  # less the encoder's padding
        if len(self._container.streams.audio) > 1 or (self._container.streams.video and not stream.duration):
            return 0
        if stream.duration:
            seconds = self._from_start(float(stream.duration * stream.time_base))
        if self._kind in ("mov", "matroska"):  # whose short gaps are not filled
            return seconds - max(_SHORTEST_GAP, seconds / 100)
        return seconds - _SLACK_SECONDS if self._kind in ("flac", "ogg") else 0

    def _frames(self) -> Iterator[Any]:
        """Frames, and between them the seconds of any gap in a clock, as a muted microphone or a video has."""
        clocked = self._kind in ("mov", "matroska")
        alone = self._kind == "matroska" and len(self._container.streams) == 1
        due, tagged, read = self._start, False, 0
        for packet in self._container.demux(self._stream):
            skipped, read = (packet.pos or 0) - read, max(packet.pos or 0, read) + packet.size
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
                    if alone and skipped > _MOST_FRAMING_BYTES:
                        raise DamageError(f"is damaged: {gap:,.1f} s after {due - self._start:,.1f} s cannot be read")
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
            for block in resampler.resample(frame):
                with np.errstate(all="ignore"):  # `Audio` refuses samples that are not finite
                    mean = block.to_ndarray().mean(0)
                yield mean


def _is_cut_short(file: IO[bytes], size: int) -> bool:
    """For Ogg and the uncompressed formats, whose lengths FFmpeg takes from whatever is there."""
    file.seek(0)
    head = file.read(28)
    if head[:4] in _SIZE_FIELDS:
        field, order = _SIZE_FIELDS[head[:4]]
        unknown = 0x7E << 8 * (field.stop - field.start - 1)  # a file written to a pipe claims nearly the most it can
        return size + 64 < int.from_bytes(head[field], order) < unknown  # some programs count the header too
    if not head.startswith(b"OggS"):
        return False
    file.seek(max(size - _OGG_PAGE_BYTES, 0))
    page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    if len(page) < 27:
        return True
    spare = len(page) - 27 - page[26] - sum(page[27 : 27 + page[26]])
    return spare < 0 or (spare > 0 and page.endswith(_PADDING * 64) and not page[5] & _OGG_LAST_PAGE)


def _stated_mp3_frames(file: IO[bytes]) -> int:
    """The count in an MP3's first frame, or 0. FFmpeg's duration may be this or a guess from the size."""
    file.seek(0)
    head = file.read(10)
    tag_bytes = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    file.seek(10 + tag_bytes if head.startswith(b"ID3") else 0)
    found = _XING_FRAMES.search(file.read(64))
    return int.from_bytes(found[1], "big") if found else 0
