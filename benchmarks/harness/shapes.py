"""The shapes that are timed. The `OTHER_` lists come from other models, and test the kernel choice between them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Gemm(NamedTuple):
    """`[m, k]` rows times a `[n, k]` weight."""

    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        """Multiplications and additions."""
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"


class Attention(NamedTuple):
    """Self-attention over `batch` sequences of one length."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    causal: bool = False

    @property
    def flops(self) -> int:
        """Those of the two matrix products, halved by a causal mask."""
        return (2 if self.causal else 4) * self.batch * self.heads * self.length**2 * self.size

    def __str__(self) -> str:
        heads = self.heads if self.kv_heads == self.heads else f"{self.heads}/{self.kv_heads}"
        return f"{self.batch} x {self.length} x {heads} x {self.size}{' causal' if self.causal else ''}"


class Rows(NamedTuple):
    """`count` rows of `width` numbers, or sequences of `width` tokens."""

    count: int  # type: ignore[assignment]
    width: int

    def __str__(self) -> str:
        return f"{self.count} x {self.width}"


@dataclass(frozen=True)
class Decoder:
    """A published model's settings, under transformers' names."""

    name: str
    config: dict[str, Any] = field(compare=False)

    @property
    def vocabulary(self) -> int:
        """The number of token ids."""
        return self.config["vocab_size"]

    @property
    def deviation(self) -> float:
        """The standard deviation of the random weights in its matrices."""
        return self.config.get("initializer_range", 0.02)


class Workload(NamedTuple):
    """Timed `calls` after `warm_ups`. Each continues new prompts of `prompt` tokens by `reply` tokens."""

    sequences: int
    prompt: int
    reply: int
    warm_ups: int
    calls: int

    def __str__(self) -> str:
        return f"{self.sequences} sequences" if self.sequences > 1 else f"{self.prompt:,}-token prompt"


def _llama(name: str, layers: int, width: int, inner: int, heads: int, kv_heads: int, **more: Any) -> Decoder:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return Decoder(name, {"model_type": "llama", "rms_norm_eps": 1e-5, **sizes, **attention, **more})


def _llama3(rope_factor: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": rope_factor, **bands}
    return {"vocab_size": 128256, "max_position_embeddings": 131072, "rope_parameters": rope}


GEMM = (
    Gemm(4096, 4096, 4096),
    Gemm(8192, 8192, 8192),
    Gemm(2048, 2048, 2048),
    Gemm(1024, 1024, 1024),
    Gemm(8192, 2304, 768),
    Gemm(8192, 768, 3072),
    Gemm(8192, 1152, 384),
    Gemm(2048, 14336, 4096),
    Gemm(2048, 4096, 14336),
    Gemm(128, 2304, 768),
    Gemm(128, 768, 3072),
    Gemm(32, 4096, 4096),
    Gemm(1, 4096, 4096),
    Gemm(1, 28672, 4096),
    Gemm(1000, 1000, 1000),
)

OTHER_GEMM = (
    # Qwen2.5-0.5B
    Gemm(2, 1152, 896),
    Gemm(13, 9728, 896),
    Gemm(77, 896, 4864),
    Gemm(700, 896, 896),
    Gemm(3001, 9728, 896),
    # BERT-large
    Gemm(5, 4096, 1024),
    Gemm(50, 3072, 1024),
    Gemm(197, 1024, 4096),
    Gemm(450, 4096, 1024),
    Gemm(1537, 1024, 1024),
    Gemm(5000, 3072, 1024),
    # Qwen2.5-7B
    Gemm(8, 3584, 18944),
    Gemm(24, 4608, 3584),
    Gemm(100, 18944, 3584),
    Gemm(300, 3584, 3584),
    Gemm(1100, 3584, 18944),
    Gemm(2500, 4608, 3584),
    # A few rows more than a whole number of tiles
    Gemm(257, 14336, 4096),
    Gemm(514, 1280, 5120),
    Gemm(1179, 768, 3072),
    # Rows that are not a multiple of 16 bytes: an odd depth, and GPT-2's vocabulary
    Gemm(2000, 1024, 333),
    Gemm(1, 50257, 768),
    Gemm(512, 50257, 768),
)

GEMM_GELU = (Gemm(8192, 3072, 768), Gemm(8192, 1536, 384), Gemm(128, 3072, 768))
OTHER_GEMM_GELU = (Gemm(16, 1536, 384), Gemm(197, 4096, 1024), Gemm(1500, 4864, 896), Gemm(5000, 4096, 1024))

ATTENTION = (
    Attention(4, 4096, 16, 16, 128),
    Attention(4, 4096, 16, 16, 128, causal=True),
    Attention(1, 8192, 32, 8, 128, causal=True),
    Attention(4, 4096, 32, 32, 64),
    Attention(8, 1024, 12, 12, 64, causal=True),
    Attention(32, 512, 12, 12, 64),
    Attention(64, 128, 12, 12, 64),
    Attention(64, 197, 12, 12, 64),
    Attention(128, 128, 12, 12, 32),
)

OTHER_ATTENTION = (
    Attention(2, 2048, 32, 32, 96, causal=True),
    Attention(16, 600, 16, 16, 96),
    Attention(2, 3001, 28, 4, 128, causal=True),
    Attention(4, 1500, 14, 2, 64, causal=True),
    Attention(16, 577, 16, 16, 64),
    Attention(100, 77, 12, 12, 64),
    Attention(48, 333, 12, 12, 32),
)

SOFTMAX = (Rows(131072, 384), Rows(65536, 768), Rows(16384, 4096), Rows(1024, 50257), Rows(512, 128256))
LAYER_NORM = SOFTMAX[:3]

# About 130 MB each, so that a kernel's start and end are a small part of its time.
BANDWIDTH = tuple(Rows(2**26 // width, width) for width in (384, 896, 1024, 3584, 8192))
ODD_WIDTHS = tuple(Rows(2**26 // width, width) for width in (387, 1023, 3001, 8191))

ENCODER_BATCHES = (Rows(1, 16), Rows(1, 128), Rows(64, 128), Rows(32, 512))
VIT_BATCHES = (1, 64)

_GPT2_SIZES = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024}
_SMOL = {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 1e5, "tie_word_embeddings": True}
LLAMA_1B = _llama("Llama-3.2-1B", 16, 2048, 8192, 32, 8, tie_word_embeddings=True, **_llama3(32.0))
LLAMA_8B = _llama("Llama-3.1-8B", 32, 4096, 14336, 32, 8, **_llama3(8.0))
# Stands in for them all under `--device cpu`. Its weights are large enough for a reply to depend on the prompt.
TINY_LLAMA = _llama(
    "tiny-Llama", 2, 64, 128, 2, 1, vocab_size=1000, max_position_embeddings=512, initializer_range=0.125
)
DECODERS = (
    Decoder("GPT-2", {"model_type": "gpt2", "vocab_size": 50257, **_GPT2_SIZES}),
    _llama("SmolLM2-135M", 30, 576, 1536, 9, 3, **_SMOL),
    LLAMA_1B,
    LLAMA_8B,
)

ONE_SEQUENCE = Workload(1, 128, 128, warm_ups=2, calls=3)
_FIRST_TOKEN = Workload(1, 2048, 1, warm_ups=3, calls=5)
_LONG_CONTEXT = Workload(1, 8192, 64, warm_ups=1, calls=3)
QUANTIZED_WORKLOADS = (
    _FIRST_TOKEN._replace(warm_ups=2, calls=3),  # first, since peak memory is read after the first call
    Workload(1, 128, 48, warm_ups=1, calls=2),
    *(Workload(sequences, 128, 48, warm_ups=1, calls=1) for sequences in (16, 32, 64)),
    Workload(256, 32, 16, warm_ups=1, calls=1),
    Workload(1, 512, 1, warm_ups=2, calls=3),
)
DECODER_WORKLOADS = {
    LLAMA_1B: (Workload(64, 128, 128, warm_ups=2, calls=3), _FIRST_TOKEN, _LONG_CONTEXT),
    LLAMA_8B: (_FIRST_TOKEN, _LONG_CONTEXT),
}
