"""Puts replicas of a decoder or a speech model behind Ray Serve: one on each GPU, or on the CPU if there is none.

    pip install ".[ray]"
    python examples/ray_serve.py [-m MODEL] [--address auto]
    curl localhost:8000 -d '{"prompt": [{"role": "user", "content": "Hello"}], "max_new_tokens": 20}'
    curl localhost:8000 --data-binary @talk.mp3     # with a speech model

The prompt is what `generate` takes, and the other fields are its options. Ctrl-C stops the replicas.
"""

import argparse
import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray_cluster
from starlette.requests import Request
from starlette.responses import JSONResponse

import warpnet as wn

REQUESTS_EACH = 64


class Replica:
    """Each request has a thread, so that a replica's replies share its model's steps."""

    def __init__(self, model: str, device: str) -> None:
        self.model, self.threads = wn.load(model, device=device), ThreadPoolExecutor(REQUESTS_EACH)

    async def __call__(self, request: Request) -> JSONResponse:
        body = await request.body()
        try:
            return JSONResponse(await asyncio.wrap_future(self.threads.submit(self.answer, body)))
        except (ValueError, TypeError) as error:  # which WarpNet's errors about inputs are too
            return JSONResponse({"error": str(error)}, 400)

    def answer(self, body: bytes) -> dict:
        if self.model.can_transcribe:
            result = self.model.transcribe(body, progress=False)
            return {"text": result.text, "language": result.language}
        options = dict(json.loads(body))
        prompt = options.pop("prompt", None)
        reply = self.model.generate(prompt, **options)
        return {"text": reply.text, "finish_reason": reply.finish_reason}


def run(options: argparse.Namespace) -> None:
    from ray import serve

    pool = ray_cluster.Pool.fit()
    count = options.replicas or pool.actors
    shares = {kind: amount * min(pool.actors / count, 1) for kind, amount in pool.resources.items()}
    replicas = serve.deployment(
        Replica, num_replicas=count, max_ongoing_requests=REQUESTS_EACH, ray_actor_options=shares
    )
    serve.start(http_options={"host": options.host, "port": options.port})
    try:
        serve.run(replicas.bind(options.model, pool.device), name="warpnet")
        print(f"Serving {count} replica(s) on http://{options.host}:{options.port}", flush=True)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
    finally:
        serve.delete("warpnet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve replicas of a model on a Ray cluster.")
    parser.add_argument("--replicas", type=int, help="default: one for each GPU, or for every two cores")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = ray_cluster.parse(parser, "HuggingFaceTB/SmolLM2-135M-Instruct")
    with ray_cluster.connected(options.address):
        run(options)
