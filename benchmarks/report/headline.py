"""The README's table: a few jobs, each against the program that a user would otherwise run it with."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.harness.results import Result
from benchmarks.report import tables


class _Line(NamedTuple):
    """`rows` is a pattern that finds every case of the job in "group, case", and `peer` one that finds its peer."""

    job: str
    weights: str
    rows: str
    peer: str


_LINES = (
    _Line(
        "Llama 8B: decoding, prompts and throughput", "random", r"^Load, (decode step|throughput|prefill), .*8B", "vLLM"
    ),
    _Line("Llama 8B in FP8", "random", r"^FP8, Llama", "vLLM"),
    _Line("Qwen3-30B-A3B, a mixture of experts", "random", r"^Experts, Qwen3.* in bfloat16", "vLLM"),
    _Line("Llama 8B from GGUF, one sequence", "random", r"^GGUF", "llama.cpp"),
    _Line("Whisper turbo, an hour of audio", "random", r"^Whisper.*an hour", "transformers"),
    _Line("MiniLM, 20,000 texts, tokenizers 0.2x", "real", r"^20,000 texts, all", "sentence-transformers"),
    _Line("The same, with tokenizers 1.x for WarpNet alone", "real", r"^20,000 texts, tok", "sentence-transformers"),
    _Line("MiniLM, process start to first vector", "real", r"^Process start", "sentence-transformers"),
    _Line("On a CPU: small decoders, decoding", "real", r"^CPU.*, a step of decoding", "llama.cpp"),
    _Line("On a CPU: small decoders, prompts", "real", r"^CPU.*, a prompt", "llama.cpp"),
    _Line("On a CPU: MiniLM in float32", "real", r"^CPU(, 512 sentences|.*MiniLM.*float32)", "ONNX Runtime"),
)


def block(measured: Sequence[Result]) -> str:
    """The table, without the jobs that have not been run, and its hardware."""
    lines, used = [], []
    for line in _LINES:
        for result in measured:
            rows = [row for row in result.rows if re.search(line.rows, f"{row.group}, {row.name}")]
            used += [(line, result, row) for row in rows]
        for found in tables.summarise(line.job, [row for own, _, row in used if own is line]):
            if found.peer.startswith(line.peer):
                peer = f"{line.peer}, from an earlier run" if "(stored)" in found.peer else line.peer
                ratios = map(tables.ratio_text, (found.mean, found.worst))
                cases = str(found.rows) if found.measured == found.rows else f"{found.measured} of {found.rows}"
                lines.append([line.job, line.weights, peer, *ratios, cases])
    table = tables.table(["Job", "Weights", "Against", "Geometric mean", "Worst", "Cases"], lines)
    return f"{table}\n\nMeasured on {hardware([result for _, result, _ in used])}."


def hardware(measured: Sequence[Result]) -> str:
    """Each card, and each host that ran a part without one."""
    names = list(dict.fromkeys(result.context.get("card", result.context["host"]) for result in measured))
    if len(names) < 2:
        return "".join(names)
    return f"{', on '.join(names[:-1])} and on {names[-1]}"
