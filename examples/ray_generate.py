"""Adds "reply", "finish_reason" and "error" columns to Parquet files of prompts, with Ray Data.

    pip install ".[ray]"
    python examples/ray_generate.py prompts.parquet replies/ --chat [--address auto]

Rows come out in any order and keep all their columns. A prompt that is refused gets an error, and the job goes on.
"""

import argparse

import pyarrow as pa
import ray_cluster

import warpnet as wn


class Generator:
    """The actor. Its model's engine decides how many of a batch's prompts run at once."""

    def __init__(self, options: argparse.Namespace, device: str) -> None:
        self.model, self.options = wn.load(options.model, device=device), options

    def __call__(self, batch: pa.Table) -> pa.Table:
        options = self.options
        prompts = {
            row: [{"role": "user", "content": text}] if options.chat and text else text
            for row, text in enumerate(batch[options.column].to_pylist())
        }
        settings = {"max_new_tokens": options.max_new_tokens, "temperature": options.temperature}
        columns = {name: [None] * len(batch) for name in ("reply", "finish_reason", "error")}
        while True:
            try:
                replies = self.model.generate_batch(list(prompts.values()), **settings)
                break
            except wn.InputError as error:  # prompts are checked before any runs, so little work is lost
                if not hasattr(error, "index"):
                    raise
                row = list(prompts)[error.index]
                columns["error"][row] = f"the prompt {error.reason}"
                del prompts[row]
        for row, reply in zip(prompts, replies, strict=True):
            columns["reply"][row], columns["finish_reason"][row] = reply.text, reply.finish_reason
        for name, values in columns.items():
            batch = batch.append_column(name, pa.array(values, pa.string()))
        return batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a column of Parquet files on a Ray cluster.")
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a new folder for the result")
    parser.add_argument("--column", default="prompt", help="the column of prompts (default: prompt)")
    parser.add_argument("--chat", action="store_true", help="answer each prompt as a user's message")
    parser.add_argument("-n", "--max-new-tokens", type=int)
    parser.add_argument("-t", "--temperature", type=float)
    options = ray_cluster.parse(parser, "HuggingFaceTB/SmolLM2-135M-Instruct")
    with ray_cluster.connected(options.address):
        ray_cluster.Pool.fit().write(ray_cluster.read_parquet(options), Generator, options, {"cuda": 2048, "cpu": 64})
