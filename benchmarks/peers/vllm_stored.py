"""vLLM's figures from an earlier run, for a machine that lacks it.

They are vLLM 0.26.0's on an H100 80GB HBM3, in bfloat16, with its defaults, FlashAttention-3 and CUDA graphs.
They come from the part `load` and from another script with the same kinds of load; where both have one, the better.
"""

from benchmarks.load.workloads import FIRST_TOKEN_P50, FIRST_TOKEN_P99, TOKEN_P50, TOKEN_P99

NAME = "vLLM on an H100 (stored)"

# By model, kind of row, and case. Throughput is in output tokens a second, the start in s, and all else in ms.
FIGURES: dict[str, dict[str, dict[str, float]]] = {
    "Llama-3.1-8B": {
        "start": {"": 81.5},
        "fresh arrivals": {FIRST_TOKEN_P50: 30.9, FIRST_TOKEN_P99: 75.5, TOKEN_P50: 8.4, TOKEN_P99: 9.6},
        "warm arrivals": {FIRST_TOKEN_P50: 31.2, FIRST_TOKEN_P99: 70.0, TOKEN_P50: 8.66, TOKEN_P99: 10.2},
        "step": {"batch 1": 6.32, "batch 8": 6.54, "batch 32": 6.77, "batch 64": 7.34},
        "throughput": {"256 x 128/128": 14680, "768 x 128/128": 13720, "96 x 1000/300": 4971, "48 x 2048/128": 1650},
        "prefill": {"first token of 2,048": 52.8, "first token of 16,384": 481},
    },
    "Llama-3.2-1B": {
        "start": {"": 95.7},
        "fresh arrivals": {FIRST_TOKEN_P50: 52, FIRST_TOKEN_P99: 88, TOKEN_P50: 19.6, TOKEN_P99: 24.0},
        "warm arrivals": {FIRST_TOKEN_P50: 61.2, FIRST_TOKEN_P99: 614, TOKEN_P50: 16.5, TOKEN_P99: 26.6},
        "step": {"batch 1": 2.22, "batch 8": 2.51, "batch 32": 4.03, "batch 64": 3.69},
        "throughput": {"256 x 128/128": 30520, "768 x 128/128": 22690, "96 x 1000/300": 15780, "48 x 2048/128": 7132},
        "prefill": {"first token of 2,048": 16.6, "first token of 16,384": 103.4},
    },
    "Qwen3-30B-A3B": {  # with vLLM's dummy weights
        "step": {"batch 1": 4.62, "batch 8": 11.4, "batch 64": 23.0},
        "throughput": {"256 x 128/128": 8331},
        "prefill": {"first token of 2,048": 68.0},
    },
}

# The same vLLM with its own FP8 weights and activations, on Llama-3.1-8B's shape and by workload, in the same units.
FP8_NAME = "vLLM's FP8 on an H100 (stored)"
FP8_FIGURES = {
    "batch 1": 4.20,
    "batch 8": 4.30,
    "batch 32": 4.95,
    "batch 64": 5.23,
    "256 x 128/128": 18820,
    "96 x 1000/300": 6366,
    "1 x 2048/1": 38.5,
}
