"""`/v1/embeddings`, `/v1/rerank` and `/classify`."""

import asyncio
import base64
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from warpnet.serve.api import images
from warpnet.serve.api.encoder_bodies import ClassifyRequest, EmbeddingsRequest, RerankRequest
from warpnet.serve.errors import ApiError
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.wire import to_json
from warpnet.serve.runtime.batcher import Rows
from warpnet.serve.runtime.instance import Instance
from warpnet.tasks.encode import scores

_QUICK_NUMBERS = 1 << 14  # more than this are written out in a thread


async def embeddings(call: Call, body: EmbeddingsRequest) -> bytes:
    """OpenAI's embeddings."""
    instance = call.admit()
    width = body.dimensions or instance.model.dimension
    result = await _run(call, instance, "vectors", await _inputs(call, instance, body.input), body.truncate)

    def write() -> bytes:
        rows = np.ascontiguousarray(result.rows[:, :width], "<f4")
        if body.dimensions:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        packed = body.encoding_format == "base64"
        data = [
            {"object": "embedding", "index": index, "embedding": base64.b64encode(row).decode() if packed else row}
            for index, row in enumerate(rows)
        ]
        return to_json({"object": "list", "model": call.served.name, "data": data, **_usage(result)})

    return await _written(write, result)


async def rerank(call: Call, body: RerankRequest) -> bytes:
    """Cohere's rerank."""
    query, texts = body.query, body.documents
    if (size := len(query) * len(texts)) > (most := call.state.settings.max_body):
        message = f"the query is read with each document, {size:,} characters in all, and the limit is {most:,}"
        raise ApiError(413, "body_too_large", message, "query")
    call.log_inputs(len(texts), query)
    instance = call.admit()
    activation = instance.activation("rerank")
    result = await _run(call, instance, "logits", [(query, text) for text in texts], body.truncate)
    values = activation(result.rows)[:, 0]
    results = [
        {"index": index, "relevance_score": values[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-result.rows[:, 0], kind="stable")[: body.top_n].tolist()
    ]
    return to_json({"id": os.urandom(12).hex(), "model": call.served.name, "results": results, **_usage(result)})


async def classify(call: Call, body: ClassifyRequest) -> bytes:
    """Each input's labels, best first."""
    instance = call.admit()
    activation, labels = instance.activation("classify"), instance.model.labels
    result = await _run(call, instance, "logits", await _inputs(call, instance, body.input), body.truncate)

    def write() -> bytes:
        ranked = scores.ranked(result.rows, activation, labels, body.top_k)
        data = [{"index": index, "label": next(iter(row)), "scores": row} for index, row in enumerate(ranked)]
        return to_json({"object": "list", "model": call.served.name, "data": data, **_usage(result)})

    return await _written(write, result)


async def _inputs(call: Call, instance: Instance, inputs: list[Any]) -> list[Any]:
    takes_images = instance.model.takes_images
    call.log_inputs(len(inputs), "(image)" if takes_images else inputs[0])
    return await instance.in_thread(lambda: images.decode(inputs), call.body_bytes) if takes_images else inputs


async def _run(call: Call, instance: Instance, output: str, inputs: list[Any], may_cut: bool) -> Rows:
    result = await instance.run(output, inputs)
    call.entry.input_tokens = sum(result.lengths)
    if not may_cut and any(result.cut):
        limit = instance.model.max_length
        message = f"input {result.cut.index(True)} has over {limit} tokens, the model's limit, and truncate is false"
        raise ApiError(400, "context_length_exceeded", message)
    return result


def _usage(result: Rows) -> dict[str, object]:
    tokens, cut = sum(result.lengths), [index for index, was_cut in enumerate(result.cut) if was_cut]
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, **({"truncated": cut} if cut else {})}


async def _written(write: Callable[[], bytes], result: Rows) -> bytes:
    return write() if result.rows.size <= _QUICK_NUMBERS else await asyncio.to_thread(write)
