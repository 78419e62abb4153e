"""`wn.profile` and its report. Times vary, and a model's ops may be fused anew, so of those only the types are kept."""

import json
from pathlib import Path

import warpnet as wn
from tests.compatibility.program.tensors import seeded

PASS_FIGURES = ["op_seconds", "flops", "bytes", "flop_utilisation", "bandwidth_utilisation"]
OP_FIGURES = ["count", "seconds", "flops", "bytes", "intensity", "roofline_seconds", "roofline_share"]


def are_figures(owner, names):
    return {name: getattr(owner, name) >= 0 for name in names}


def keys_of(value):
    """The keys of a report's dict, with those of the first item of each list."""
    if isinstance(value, dict):
        return {key: keys_of(item) for key, item in value.items()}
    return keys_of(value[0]) if isinstance(value, list | tuple) and value else None


def reports():
    embedder, decoder = wn.load("embedder", "cpu"), wn.load("llama", "cpu")
    x, weight = seeded(0, 4, 8), seeded(1, 16, 8)
    with wn.profile(title="Four kinds") as report:
        embedder.embed(["the cat sat.", "cats"])
        decoder.generate("the cat", max_new_tokens=2, ignore_eos=True)
        wn.graph(wn.ops.relu)(x)
        wn.ops.linear(x, weight)

    yield "figures", are_figures(report, ["flop_utilisation", "bandwidth_utilisation", "block_seconds"])
    passes = {found.kind: found for found in report.passes}
    for kind, found in passes.items():
        yield kind, {name: getattr(found, name) for name in ("title", "sequences", "tokens", "longest", "dtype")}
        yield f"{kind} figures", [found.calls >= 1, found.graph_seconds is None, are_figures(found, PASS_FIGURES)]
        yield f"{kind} ops", [are_figures(op, OP_FIGURES) for op in (found.ops[0], found.rows[0])]
    (linear,) = passes["eager ops"].ops
    yield "linear", {name: getattr(linear, name) for name in ("name", "shape", "dtype", "count", "flops", "bytes")}
    yield "its bound and kernels", [linear.bound in ("compute", "memory", "launch"), len(linear.kernels) > 0]
    ceilings = passes["eager ops"].ceilings
    yield "ceilings", [ceilings.device, bool(ceilings.hardware), ceilings.flops_per_second["float32"] > 0]
    yield "other ceilings", are_figures(ceilings, ["bytes_per_second", "launch_seconds"])

    yield "table", "Four kinds" in str(report)
    yield "page", ["<html" in report.to_html(), "Four kinds" in report.to_html()]
    yield "dict", keys_of(report.to_dict())
    yield "json", keys_of(json.loads(report.to_json())) == keys_of(report.to_dict())
    drawings = [report.roofline_svg(), report.roofline_svg(index=0)]
    drawings += [report.timeline_svg(), report.timeline_svg(index=1)]
    yield "drawings", [drawing.startswith("<svg") for drawing in drawings]
    for name, content in {"a.html": report.to_html(), "a.json": report.to_json(), "a.svg": drawings[0]}.items():
        report.save(path=name)
        yield f"save {name}", Path(name).read_text("utf-8") == content
    with wn.profile() as untitled:
        wn.ops.relu(x)
    yield "default title", "WarpNet profile" in str(untitled)
