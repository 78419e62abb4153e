"""Writes data/ from release 0.1.0, commit 523498a. A later version's results must never replace the release's.

To add to the program, copy this folder into a checkout of that commit, run there

    python -m tests.compatibility.record

and copy data/ back.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

import warpnet as wn
from tests.compatibility import checkpoints, pickles, program
from tests.compatibility.results import DATA, plain
from tests.compatibility.saves import PROMPT, SAVES


def write_results(path, results):
    """One result on each line, so that a change is easy to review."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in results.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_saves():
    logits = {}
    for name in SAVES:
        source, form = name.split("-")
        model = wn.load(source, "cpu", quantize=form)
        model.save(DATA / name)
        logits[name] = model.forward(PROMPT).numpy()
    save_file(logits, DATA / "logits.safetensors")


def record_pickles():
    objects = pickles.make_objects()
    write_results(DATA / "pickles/contents.json", {name: plain(pickles.describe(objects[name])) for name in objects})
    for name, value in objects.items():
        with (DATA / f"pickles/{name}.pickle").open("wb") as file:
            pickles.Pickler(file, protocol=4).dump(value)


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(checkpoints.make_all(Path(folder)))
        for part in program.PARTS:
            write_results(DATA / f"program/{part}.json", program.run(part))
        record_saves()
        record_pickles()


if __name__ == "__main__":
    main()
