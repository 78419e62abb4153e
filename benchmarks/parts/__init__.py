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
    "decoders",
    "decoder_scale",
    "quantized",
    "server",
)
PARTS = (*GPU_PARTS, "cpu", "cpu_decoder")
