"""`/v1/embeddings`, `/v1/rerank` and `/classify`."""

import asyncio
import base64
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from warpnet.serve.api import images
from warpnet.serve.api.body import Body, shown
from warpnet.serve.errors import ApiError, invalid
from warpnet.serve.http.endpoint import Call, to_json
from warpnet.serve.runtime.batcher import Rows
from warpnet.serve.runtime.instance import Instance
from warpnet.tasks.encode import scores

_QUICK_NUMBERS = 1 << 14  # more than this are written out in a thread


async def embeddings(call: Call, body: Body) -> bytes:
    """OpenAI's embeddings."""
    served = call.model(body, "embed")
    body.allow(("model", "input", "encoding_format", "dimensions", "truncate", "user"))
    packed = body.choice("encoding_format", ("float", "base64"), "float") == "base64"
    with served.admit() as instance:
        dimensions = body.count("dimensions", instance.width)
        width = dimensions or instance.model.dimension
        result = await _run(call, body, instance, "vectors", await _inputs(call, body, instance, pairs=False))

    def write() -> bytes:
        rows = np.ascontiguousarray(result.rows[:, :width], "<f4")
        if dimensions:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        data = [
            {"object": "embedding", "index": index, "embedding": base64.b64encode(row).decode() if packed else row}
            for index, row in enumerate(rows)
        ]
        return to_json({"object": "list", "model": served.name, "data": data, **_usage(result)})

    return await _written(write, result)


async def rerank(call: Call, body: Body) -> bytes:
    """Cohere's rerank."""
    served = call.model(body, "rerank")
    body.allow(("model", "query", "documents", "top_n", "return_documents", "truncate"), {"rank_fields": [["text"]]})
    query, top_n, with_text = body.text("query"), body.count("top_n"), body.flag("return_documents")
    if not query:
        raise body.wrong("query", "a string that is not empty")
    listed = body.items("documents", call.state.settings.max_inputs, "a list of strings")
    texts = [item.get("text") if isinstance(item, dict) else item for item in listed]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise invalid("documents", f'document {index} is {shown(listed[index])}, not a string or {{"text": ...}}')
    if (size := len(query) * len(texts)) > (most := call.state.settings.max_body):
        message = f"the query is read with each document, {size:,} characters in all, and the limit is {most:,}"
        raise ApiError(413, "body_too_large", message, "query")
    call.note(len(texts), query)
    with served.admit() as instance:
        activation = instance.activation("rerank")
        result = await _run(call, body, instance, "logits", [(query, text) for text in texts])
    values = activation(result.rows)[:, 0]
    results = [
        {"index": index, "relevance_score": values[index]} | ({"document": {"text": texts[index]}} if with_text else {})
        for index in np.argsort(-result.rows[:, 0], kind="stable")[:top_n].tolist()
    ]
    return to_json({"id": os.urandom(12).hex(), "model": served.name, "results": results, **_usage(result)})


async def classify(call: Call, body: Body) -> bytes:
    """Each input's labels, best first."""
    served = call.model(body, "classify")
    body.allow(("model", "input", "top_k", "truncate"))
    top_k = body.count("top_k")
    with served.admit() as instance:
        activation, labels = instance.activation("classify"), instance.model.labels
        result = await _run(call, body, instance, "logits", await _inputs(call, body, instance, pairs=True))

    def write() -> bytes:
        ranked = scores.ranked(result.rows, activation, labels, top_k)
        data = [{"index": index, "label": next(iter(row)), "scores": row} for index, row in enumerate(ranked)]
        return to_json({"object": "list", "model": served.name, "data": data, **_usage(result)})

    return await _written(write, result)


async def _inputs(call: Call, body: Body, instance: Instance, *, pairs: bool) -> list[Any]:
    inputs = body.inputs("input", call.state.settings.max_inputs, pairs=pairs)
    takes_images = instance.model.takes_images
    call.note(len(inputs), "(image)" if takes_images else inputs[0])
    return await asyncio.to_thread(images.decode, inputs) if takes_images else inputs


async def _run(call: Call, body: Body, instance: Instance, output: str, inputs: list[Any]) -> Rows:
    may_cut = body.flag("truncate", True)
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
