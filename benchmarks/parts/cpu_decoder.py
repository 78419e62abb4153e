"""SmolLM2-135M-Instruct without a GPU, against transformers in float32, each in fresh processes."""

import statistics
from functools import partial

from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.processes import OFFLINE, run_module
from benchmarks.trials.cpu_decoder import LIBRARIES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRIALS = 5


def cases(setup: Setup) -> list[Case]:
    """The time of each token after the first."""
    return [Case("CPU, decoding", MODEL.partition("/")[2], _measure, _download, limit_s=900)]


def _download() -> None:
    from huggingface_hub import hf_hub_download

    for name in ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        hf_hub_download(MODEL, f"{name}.json")
    hf_hub_download(MODEL, "model.safetensors")


def _round() -> dict[str, float]:
    trial = partial(run_module, "benchmarks.trials.cpu_decoder", variables=OFFLINE, limit_s=300)
    found = {library: trial(library, MODEL) for library in LIBRARIES}
    if found[WARPNET]["tokens"] != found["transformers"]["tokens"]:
        raise WrongAnswerError(f"{WARPNET}'s reply is not the same as transformers'")
    return {library: 1000 * figures["step_seconds"] for library, figures in found.items()}


def _measure() -> Figures:
    rounds = [_round() for _ in range(_TRIALS)]
    times = {library: statistics.median(found[library] for found in rounds) for library in LIBRARIES}
    return compare("ms a token", times, " against ".join(f"{1000 / ms:.1f}" for ms in times.values()) + " tokens/s")
