"""The CPU's kernels against llama.cpp and ONNX Runtime. docs/cpu.md says what `--llama-cpp-path` must hold."""

from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import warpnet as wn
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.processes import OFFLINE, run_module
from benchmarks.parts.cpu import encoder_files
from benchmarks.parts.cpu_decoder import MODEL
from benchmarks.trials.cpu_races import LLAMA_CPP, ONNX, PROMPT_TOKENS, TEXTS
from warpnet.backends.native.library import variants

_TRIAL = "benchmarks.trials.cpu_races"
_ROUNDS, _LIMIT_S = 15, 900  # so many, since a shared host's speed can halve between two turns


class _Race(NamedTuple):
    """llama.cpp reads `file`. So does WarpNet, unless it has a `form` of its own."""

    name: str
    file: str
    form: str | None = None


_OWN_FORMS = (
    _Race("SmolLM2-135M, bfloat16", "smol-bf16.gguf", "bfloat16"),
    _Race("SmolLM2-135M, int8 against Q8_0", "smol-Q8_0.gguf", "int8"),
    _Race("SmolLM2-135M, int4 against Q4_0", "smol-Q4_0.gguf", "int4"),
)
_SAME_FILES = (
    _Race("SmolLM2-135M, Q4_K_M", "smol-Q4_K_M.gguf"),
    _Race("Granite 3.1 1B-A400M, Q4_K_M", "granite-Q4_K_M.gguf"),
)


def cases(setup: Setup) -> list[Case]:
    """The fastest kernels' races, and their memory. Where those use AMX, the encoder also races without it."""
    devices = {"auto": "CPU"} | ({"avx512_vnni": "CPU without AMX"} if "amx" in variants() else {})
    found = encoder_cases(setup, devices) + decoder_cases(setup, "auto", "CPU")
    for race in _SAME_FILES if setup.llama_cpp_path else ():
        measure, prepare = partial(_memory_figures, setup, race), partial(_model, setup, race)
        found.append(Case("CPU, a decoder's peak memory", race.name, measure, prepare, limit_s=_LIMIT_S))
    return found


def encoder_cases(setup: Setup, devices: dict[str, str]) -> list[Case]:
    """`devices` has the name in the tables of each choice of kernels. They all take turns in one race."""
    return [
        Case(
            f"{device}, {texts}",
            f"all-MiniLM-L6-v2, {form}",
            partial(_encoder_figures, setup, tuple(devices), key, f"{form} {kernels}"),
            partial(encoder_files, setup),
            limit_s=_LIMIT_S,
        )
        for kernels, device in devices.items()
        for key, texts in (("many", f"{TEXTS} texts in turns"), ("one", "one short text"))
        for form in ("float32", "int8")
    ]


def decoder_cases(setup: Setup, kernels: str, device: str) -> list[Case]:
    """There are none without `--llama-cpp-path`."""
    return [
        Case(
            f"{device}, {work}",
            race.name,
            partial(_decoder_figures, setup, race, kernels, key),
            partial(_model, setup, race),
            limit_s=_LIMIT_S,
        )
        for key, work in (("step", "a step of decoding"), ("prompt", f"a prompt of {PROMPT_TOKENS} tokens"))
        for race in _OWN_FORMS + _SAME_FILES
        if setup.llama_cpp_path
    ]


@cache
def _encoders(setup: Setup, kernels: tuple[str, ...]) -> Any:
    folder = encoder_files(setup)[ONNX]
    return run_module(_TRIAL, "encoders", _ROUNDS, folder, *kernels, variables=OFFLINE, limit_s=_LIMIT_S)


def _encoder_figures(setup: Setup, kernels: tuple[str, ...], key: str, entrant: str) -> Figures:
    seconds = _encoders(setup, kernels)[key]
    return compare("ms", {WARPNET: 1000 * seconds[entrant], ONNX: 1000 * seconds[ONNX]})


def _in_folder(setup: Setup, name: str) -> Path:
    assert setup.llama_cpp_path
    if not (path := setup.llama_cpp_path.resolve() / name).exists():
        raise FileNotFoundError(f"--llama-cpp-path: {path} is missing")
    return path


@cache
def _model(setup: Setup, race: _Race) -> tuple[str, str]:
    """What WarpNet loads, and its dtype."""
    if race.form is None:
        return str(_in_folder(setup, race.file)), "float32"
    if race.form == "bfloat16":
        wn.load(MODEL, "cpu")  # which downloads it
        return MODEL, race.form
    wn.load(MODEL, "cpu", quantize=race.form).save(folder := setup.scratch / race.form)
    return str(folder), "float32"


def _run(setup: Setup, kernels: str, *arguments: object) -> Any:
    libraries = {"LLAMA_CPP_LIB_PATH": str(_in_folder(setup, "avx2" if kernels == "avx2" else "native"))}
    return run_module(_TRIAL, *arguments, variables=OFFLINE | libraries, limit_s=_LIMIT_S)


@cache
def _decoders(setup: Setup, race: _Race, kernels: str) -> Any:
    return _run(setup, kernels, "decoders", kernels, _ROUNDS, *_model(setup, race), _in_folder(setup, race.file))


def _decoder_figures(setup: Setup, race: _Race, kernels: str, key: str) -> Figures:
    seconds, tokens = _decoders(setup, race, kernels)[key], PROMPT_TOKENS if key == "prompt" else 1
    rates = " against ".join(f"{tokens / each:,.0f}" for each in seconds.values())
    return compare("ms", {name: 1000 * each for name, each in seconds.items()}, f"{rates} tokens/s")


def _memory_figures(setup: Setup, race: _Race) -> Figures:
    path = _in_folder(setup, race.file)
    peaks = {library: _run(setup, "auto", "memory", library, path) for library in (WARPNET, LLAMA_CPP)}
    return compare("MB", peaks, f"the file has {path.stat().st_size / 1e6:,.0f} MB")
