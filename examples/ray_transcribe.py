"""Transcribes audio files with Ray Data, to Parquet with "path", "text", "language", "segments" and "error".

    pip install ".[audio,ray]"
    python examples/ray_transcribe.py recordings/ transcripts/ [--address auto]

Rows come out in any order. A file that is damaged gets an error, and the job goes on.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import ray_cluster

import warpnet as wn

SEGMENT = pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})
SCHEMA = pa.schema({**dict.fromkeys(("path", "text", "language", "error"), pa.string()), "segments": pa.list_(SEGMENT)})


class Transcriber:
    """The actor. Each file has a thread, which decodes it, and their windows share the model's steps."""

    def __init__(self, options: argparse.Namespace, device: str) -> None:
        self.model, self.language = wn.load(options.model, device=device), options.language

    def __call__(self, batch: pa.Table) -> pa.Table:
        with ThreadPoolExecutor(len(batch) or 1) as threads:
            return pa.Table.from_pylist(list(threads.map(self.transcribe, batch.to_pylist())), SCHEMA)

    def transcribe(self, file: dict) -> dict:
        try:
            result = self.model.transcribe(file["bytes"], language=self.language, timestamps=True, progress=False)
        except wn.InputError as error:
            if not hasattr(error, "index"):  # it is about an option, and not about this file
                raise
            return {"path": file["path"], "error": f"the file {error.reason}"}
        segments = [segment._asdict() for segment in result.segments]
        return {"path": file["path"], "text": result.text, "language": result.language, "segments": segments}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Transcribe audio files on a Ray cluster.")
    parser.add_argument("input", help="an audio file, or a folder of them")
    parser.add_argument("output", help="a new folder for the result")
    parser.add_argument("--language", help="default: detected in each file")
    options = ray_cluster.parse(parser, "openai/whisper-small")
    with ray_cluster.connected(options.address):
        import ray

        files = ray.data.read_binary_files(options.input, include_paths=True)
        ray_cluster.Pool.fit().write(files, Transcriber, options, {"cuda": 16, "cpu": 2})
