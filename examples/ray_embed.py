"""Adds an "embedding" column to Parquet files with Ray Data: one actor on each GPU, or CPU actors if there is none.

    pip install ".[ray]"
    python examples/ray_embed.py texts.parquet vectors/ [--address auto]

Without --address, Ray runs on this machine alone. Rows come out in any order and keep all their columns.
"""

import argparse

import pyarrow as pa
import ray_cluster

import warpnet as wn


class Embedder:
    """The actor. It is given the model's name, not its weights, and loads them onto the GPU that Ray gave it."""

    def __init__(self, options: argparse.Namespace, device: str) -> None:
        self.model, self.column = wn.load(options.model, device=device), options.column

    def __call__(self, batch: pa.Table) -> pa.Table:
        texts = ["" if text is None else text for text in batch[self.column].to_pylist()]
        vectors = self.model.embed(texts, progress=False)
        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return batch.append_column("embedding", lists)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Embed a column of Parquet files on a Ray cluster.")
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder for the result")
    parser.add_argument("--column", default="text", help="the column to embed (default: text); null counts as ''")
    options = ray_cluster.parse(parser, "sentence-transformers/all-MiniLM-L6-v2")
    with ray_cluster.connected(options.address):
        ray_cluster.Pool.fit().write(ray_cluster.read_parquet(options), Embedder, options, {"cuda": 16384, "cpu": 512})
