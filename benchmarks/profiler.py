"""Hold the profiler's times to CUPTI's, and draw real rooflines: `python -m benchmarks.profiler [--output FOLDER]`.

CUPTI watches the model's own graphs, not the profiler's. Ops are compared without dependent launch, and the whole
graph with it. The profiler's time for an op includes the gap before each of its kernels, which CUPTI's leaves out.
"""

import argparse
import json
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

import warpnet as wn
from benchmarks.harness.trace import Activity
from tuning.synthetic_network import SHAPES, RandomDecoder, RandomSource, Shape, entries, pages_of
from warpnet.backends import get_backend
from warpnet.backends.cuda.runtime import runner as runners
from warpnet.core.sampling import Sampling
from warpnet.engine import Engine, Request
from warpnet.profiler import Report

SHARE, MICROSECONDS = 0.1, 2  # two times agree if they are within either; the second is for each kernel's gap
CALLS = 48  # enough to warm the card as the profiler's own runs do
Watch = Callable[[Callable[[], object], int, int], list[list[Activity]]]


class Case(NamedTuple):
    """A profile, whose last pass `call` runs."""

    name: str
    report: Report
    call: Callable[[], object]


def bert_cases(folder: Path, layers: int = 12, width: int = 768, batches: Sequence[int] = (64, 1)) -> list[Case]:
    """`embed` of sequences of 128 tokens, by default on BERT-base's shape, with random weights."""
    random, vocab = np.random.default_rng(0), 30522
    noise = (0.02 * random.standard_normal(1_000_003, np.float32)).astype(np.float16)
    tables = {"word": vocab, "position": 512, "token_type": 2}
    tensors = {f"embeddings.{name}_embeddings.weight": np.resize(noise, (n, width)) for name, n in tables.items()}
    block = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    block |= {
        "intermediate.dense": (4 * width, width),
        "output.dense": (width, 4 * width),
        "output.LayerNorm": (width,),
    }
    shapes = {f"encoder.layer.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    for index, (name, shape) in enumerate((shapes | {"embeddings.LayerNorm": (width,)}).items()):
        weight = np.resize(noise[index:], shape)
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = weight if shape[1:] else weight + 1, noise[: shape[0]]
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "bert", "vocab_size": vocab, "hidden_size": width, "intermediate_size": 4 * width}
    config |= {"num_hidden_layers": layers, "num_attention_heads": width // 64}
    (folder / "config.json").write_text(json.dumps(config))
    model, watched = wn.load(folder, "cuda"), cache(lambda: wn.load(folder, "cuda"))  # its graphs come after CUPTI

    def case(batch: int) -> Case:
        ids = random.integers(vocab, size=(batch, 128))
        with wn.profile(f"BERT-base's shape, {batch} x 128 tokens") as report:
            model.embed(ids)
        return Case(f"bert-{batch}x128", report, lambda: watched().embed(ids))

    return [case(batch) for batch in batches]


def decoder_case(shape: Shape = SHAPES["1b"], prompt: int = 512) -> Case:
    """A prompt and one decode step through the engine, by default on Llama-3.2-1B's shape."""
    backend = get_backend("cuda")
    model, ended = RandomDecoder(RandomSource(backend), shape, pages_of(1, prompt + 1)), threading.Event()
    engine = Engine(model.network, backend)
    with wn.profile(f"Llama-3.2-1B's shape, a prompt of {prompt} tokens") as report:
        request = Request(list(range(prompt)), prompt + 2, Sampling(), frozenset(), lambda _: ended.set())
        engine.submit([request])
        ended.wait()
    engine.close()
    if request.error:
        raise request.error
    runner, (program, packed) = backend.step_runner(), model.step(entries(1, prompt + 1))
    compiled = cache(lambda _: runner.compile(program))  # once with dependent launch, and once without
    return Case("decode-1b", report, lambda: compiled(backend.target).start(packed).results())


def compare(case: Case, watch: Watch) -> list[dict[str, Any]]:
    """Microseconds by both, for each row of the table and then the whole graph. `watch` is `timing.kernel_records`."""
    part = case.report.passes[-1]
    ends = [0, *accumulate(len(op.kernels) for op in part.ops)]
    # An encoder's last kernel would store a small result to the host, and the profiler leaves out the way there.
    with wn.use_kernels(dependent_launch=False), mock.patch.object(runners, "_may_store_to_host", return_value=False):
        serial = watch(case.call, CALLS, ends[-1])
    lasted = np.median([[kernel.end - kernel.start for kernel in call] for call in serial], axis=0) / 1000
    by_op = [lasted[start:stop].sum() for start, stop in pairwise(ends)]
    spans = [(max(k.end for k in call) - call[0].start) / 1000 for call in watch(case.call, CALLS, ends[-1])]

    def line(name: str, seconds: float, cupti: Any, kernels: int) -> dict[str, Any]:
        agrees = bool(abs(1e6 * seconds - cupti) <= max(SHARE * cupti, MICROSECONDS * kernels))
        return {"name": name, "profiler_us": 1e6 * seconds, "cupti_us": float(cupti), "agrees": agrees}

    lines = []
    for row in part.rows:
        cupti = np.mean([time for op, time in zip(part.ops, by_op, strict=True) if op.key == row.key])
        lines.append(line(f"{row.name} [{row.shape}]", row.seconds, cupti, len(row.kernels)))
    return [*lines, line("whole graph", part.seconds, np.median(spans), 1)]


def save(case: Case, folder: Path) -> None:
    """The page, the figures, and the roofline of the pass that is compared."""
    for suffix in ("html", "json"):
        case.report.save(folder / f"{case.name}.{suffix}")
    (folder / f"{case.name}.svg").write_text(case.report.roofline_svg(-1), encoding="utf-8")


def run(cases: list[Case], folder: Path) -> bool:
    """Write the profiles, then compare them. Returns whether all times agree."""
    for case in cases:
        save(case, folder)
    (folder / "tables.txt").write_text("\n\n".join(str(case.report) for case in cases) + "\n", encoding="utf-8")
    print(cases[0].report, flush=True)

    from benchmarks.harness import timing  # only now, so that CUPTI is no part of the profiler's times

    timing.start()
    found = {}
    for case in cases:
        found[case.name] = lines = compare(case, timing.kernel_records)
        (folder / "cupti.json").write_text(json.dumps(found, indent=1))
        print(f"\n{case.name:<60}profiler us   CUPTI us")
        for name, ours, theirs, agrees in map(dict.values, lines):
            print(f"{name:<60}{ours:11.2f}{theirs:11.2f}{'' if agrees else '  DIFFERS'}", flush=True)
    return all(line["agrees"] for lines in found.values() for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/profile"), metavar="FOLDER")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if run([*bert_cases(Path(scratch)), decoder_case()], folder) else 1


if __name__ == "__main__":
    sys.exit(main())
