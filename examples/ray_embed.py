"""Adds an "embedding" column to Parquet files with Ray Data: one actor on each GPU, or CPU actors if there is none.

    pip install ".[ray]"
    python examples/ray_embed.py texts.parquet vectors/ [--address auto]

Without --address, Ray runs on this machine alone. Rows come out in any order and keep all their columns.
"""

import argparse
import os
import site
import tempfile
from pathlib import Path

import pyarrow as pa

import warpnet as wn


class Embedder:
    """The actor. It is given the model's name, not its weights, and loads them onto the GPU that Ray gave it."""

    def __init__(self, model: str, device: str, column: str) -> None:
        self.model, self.column = wn.load(model, device=device), column

    def __call__(self, batch: pa.Table) -> pa.Table:
        texts = ["" if text is None else text for text in batch[self.column].to_pylist()]
        vectors = self.model.embed(texts, progress=False)
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return batch.append_column("embedding", lists)


def start_private_cluster(scratch: str) -> None:
    """Starts Ray on the loopback interface, without a dashboard, usage reports or look-ups of other hosts."""
    # Even with usage reports off, Ray asks the cloud metadata addresses which cloud it is on, unless it finds a cluster
    # file in the home folder. So it gets a home that has one; models and packages stay where they are.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(HOME=scratch, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this selects loopback; Ray reads it on import
    import ray

    ray.init("local", include_dashboard=False)


def embed_files(options: argparse.Namespace) -> None:
    import ray

    resources = ray.cluster_resources()
    gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
    texts = ray.data.read_parquet(options.input)
    if options.column not in texts.columns():
        raise SystemExit(f"{options.input} has no column {options.column!r}; give --column one of {texts.columns()}")

    # Half of the cores are left for reading and writing.
    actors = gpus or max(1, cpus // 2)
    texts.map_batches(
        Embedder,
        fn_constructor_args=(options.model, "cuda" if gpus else "cpu", options.column),
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=1 if gpus else 0,
        num_cpus=cpus // (2 * actors),
        batch_size=16384 if gpus else 512,
        batch_format="pyarrow",
    ).write_parquet(options.output, mode="error")
    print(f"Wrote {options.output} with {actors} {'GPU' if gpus else 'CPU'} actor(s)")


def main() -> None:
    parser = argparse.ArgumentParser(description="Embed a column of Parquet files on a Ray cluster.")
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder for the result")
    parser.add_argument("-m", "--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--column", default="text", help="the column to embed (default: text); null counts as ''")
    parser.add_argument("--address", help="a running Ray cluster, such as 'auto' (default: start one here)")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        if options.address is None:
            start_private_cluster(scratch)
        import ray

        if options.address is not None:
            ray.init(options.address)
        try:
            embed_files(options)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
