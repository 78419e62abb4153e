"""The kernels of csrc/speech: the ops of warpnet/core/ops/speech.py and cross_attention.py, which define them."""

from dataclasses import dataclass

from warpnet.backends.cuda.interface.attention import PagingParams
from warpnet.backends.cuda.interface.common import SequenceParams
from warpnet.backends.cuda.interface.structs import FloatsIn, FloatsOut, In, Int64, IntsIn, Out, Struct
from warpnet.backends.cuda.interface.tokens import LogitParams
from warpnet.core.ops import speech

FRAME_SAMPLES, HOP_SAMPLES, FREQUENCIES = speech.FRAME_SAMPLES, speech.HOP_SAMPLES, speech.FREQUENCIES
ALWAYS, AT_START = speech.ALWAYS, speech.AT_START
MEL_FRAMES = 16  # of one block


@dataclass(kw_only=True)
class MelParams(Struct):
    """Both kernels of `LogMel`."""

    samples: FloatsIn = None
    filters: FloatsIn = None
    logs: FloatsOut  # [clips, frames, mels], from mel_power to mel_scale
    peaks: FloatsOut  # likewise: the largest of each block's logs
    frames: IntsIn = None
    out: Out = None
    clips: int
    length: int
    mels: int


@dataclass(kw_only=True)
class EncodedParams(Struct):
    """How one layer of an `EncodedKV` lies in its pool."""

    slots: IntsIn
    slot_size: Int64  # the elements from one slot to the next
    heads: int
    keys: int
    head_size: int
    aligned: bool  # every head starts on 16 bytes


@dataclass(kw_only=True)
class StoreEncodedParams(Struct):
    """`StoreEncoded`."""

    kv: In
    pool: Out  # the layer's part of slot 0
    encoded: EncodedParams
    inputs: int


@dataclass(kw_only=True)
class CrossAttentionParams(Struct):
    """`CrossAttention`."""

    q: In
    pool: In  # the layer's part of slot 0
    out: Out
    encoded: EncodedParams
    sequences: SequenceParams
    paging: PagingParams
    rows: int
    warps: int  # of a block, which has one head of one row


@dataclass(kw_only=True)
class TranscriptParams(Struct):
    """`TranscriptRules`."""

    source: LogitParams
    tokens: IntsIn
    suppressed: In
    out: FloatsOut
    end: int
    no_timestamps: int
    latest_start: int
    forbidden: float
