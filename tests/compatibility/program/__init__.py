"""A program written against release 0.1.0. It uses every public name, argument, flag and route in that release's docs.

Each part runs in a folder that holds the tiny checkpoints, and yields named results. It may use only what the
release documents, and must not be edited to make a later version pass.
"""

from tests.compatibility.program import commands, models, profiling, server, tensors
from tests.compatibility.results import plain

PARTS = {
    "encoders": models.encoders,
    "images": models.images,
    "generation": models.generation,
    "quantization": models.quantization,
    "errors": models.errors,
    "tensors": tensors.tensors,
    "ops": tensors.ops,
    "layers": tensors.layers,
    "graphs": tensors.graphs,
    "profiling": profiling.reports,
    "file_commands": commands.file_commands,
    "other_commands": commands.other_commands,
    "routes": server.routes,
    "server_options": server.options,
}


def run(part):
    """The results of one part, by name."""
    results = {}
    for name, value in PARTS[part]():
        assert name not in results, f"two results are called {name!r}"
        results[name] = plain(value)
    return results
