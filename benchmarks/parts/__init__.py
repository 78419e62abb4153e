"""Each module here is one part, and lists its rows in `cases(setup)`."""

GPU_PARTS = (
    "gemm",
    "gemm_gelu",
    "attention",
    "rows",
    "portable",
    "encoders",
    "texts",
    "start",
    "vit",
    "vision",
    "speech",
    "decoders",
    "decoder_scale",
    "quantized",
    "fp8_gemm",
    "fp8",
    "gguf",
    "gemma",
    "recurrent",
    "experts",
    "server",
    "options",
    "speculation",
    "load",  # last, since vLLM wants the whole card and a part holds some of it until it has run
)
PARTS = (*GPU_PARTS, "cpu", "cpu_decoder", "cpu_races", "cpu_avx2", "quality")
# These also run under `--device cpu`, at a small size, so that a change to them can be tried without a GPU.
SMALL_PARTS = ("server", "options", "speculation", "load")
