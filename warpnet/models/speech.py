"""A decoder that writes down what an audio encoder has heard."""

from collections.abc import Iterator
from dataclasses import dataclass

from warpnet.core.batch import Batch
from warpnet.core.operands import Heads, Norm, Sequences
from warpnet.core.ops.convolve import Convolve, Slide
from warpnet.core.ops.speech import HOP_SAMPLES, LogMel
from warpnet.core.tensor import Shape, Tensor
from warpnet.errors import UnsupportedError
from warpnet.models.decoder import DecoderNetwork
from warpnet.models.layers import Block, Forward, Projection, normalize, run_blocks
from warpnet.models.networks import Network

POSITION_SAMPLES = 2 * HOP_SAMPLES  # the audio of one of the encoder's rows, and the step from a timestamp to the next


@dataclass(frozen=True, eq=False)
class AudioEncoder:
    """Windows of audio to the keys and values that each of the decoder's layers attends to."""

    filters: Tensor
    convolutions: tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Two weights with their biases. The second halves the frames."""
    positions: Tensor
    blocks: tuple[Block, ...]
    final_norm: Norm
    heads: Heads
    """The decoder's."""
    keys_and_values: tuple[Projection, ...]

    @property
    def window_samples(self) -> int:
        """The length of every window. Shorter audio is padded with silence."""
        return self.positions.shape[0] * POSITION_SAMPLES

    @property
    def slot_shape(self) -> Shape:
        """Of one window's keys and values, as `EncodedKV` holds them."""
        return len(self.keys_and_values), 2, self.heads.count, self.positions.shape[0], self.heads.size

    @property
    def scratch_bytes(self) -> int:
        """A bound on the temporaries of one window."""
        return self.positions.shape[0] * Network(blocks=self.blocks).scratch_bytes_per_token

    def __call__(self, samples: Tensor, frames: Tensor) -> Iterator[Tensor]:
        """Each layer's keys and values for the windows, end to end. The arguments are those of `LogMel`."""
        windows, (rows, width) = samples.shape[0], self.positions.shape
        x = LogMel(samples, frames, self.filters, self.positions.dtype).run().reshape(windows, 1, 2 * rows, -1)
        for stride, (weight, bias) in enumerate(self.convolutions, 1):
            x = Convolve(x, weight, bias, Slide((1, stride), (0, 1), (0, 1)), activation="gelu").run()
        x = (x.reshape(windows, rows, width) + self.positions).reshape(-1, width)
        x = normalize(run_blocks(self.blocks, x, Forward(Sequences(windows))), self.final_norm)
        return (project(x) for project in self.keys_and_values)


@dataclass(frozen=True, kw_only=True, eq=False)
class SpeechNetwork(DecoderNetwork):
    """Its blocks attend to the `encoder`'s output too, so it runs only in the engine's steps."""

    encoder: AudioEncoder

    hears = True

    def _stream_of(self, batch: Batch) -> Tensor:
        raise UnsupportedError("this is a speech model, which takes audio and not texts; use transcribe")
