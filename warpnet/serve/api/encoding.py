"""The steps that every route to an encoder shares, whatever the shape of its request and response."""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.serve.api import images
from warpnet.serve.errors import ApiError, invalid
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.wire import to_json
from warpnet.serve.runtime.batcher import Rows
from warpnet.serve.runtime.instance import Instance
from warpnet.tasks.encode.request import Request

_MAX_NUMBERS_ON_THE_LOOP = 1 << 14  # a larger response is built in a thread


async def run_inputs(call: Call, instance: Instance, request: Request, inputs: list[Any], truncate: bool) -> Rows:
    """A row for each text, pair, list of token ids or encoded image."""
    model = instance.model
    if model.takes_images and (not model.takes_texts or any(map(images.is_data_url, inputs))):
        call.log_inputs(len(inputs), "(image)")
        files = await instance.in_thread(lambda: images.decode(inputs, among_texts=model.takes_texts), call.body_bytes)
        return await _run(call, instance, request, files, truncate)
    call.log_inputs(len(inputs), inputs[0])
    if isinstance(inputs[0], list):
        _require_special_tokens(instance, inputs)
    return await _run(call, instance, request, inputs, truncate)


async def run_rerank(call: Call, instance: Instance, query: str, documents: list[str], truncate: bool) -> Rows:
    """The logit of each document."""
    size = len(query) * len(documents)
    limit = call.state.settings.max_body
    if size > limit:
        message = f"the query is read with each document, {size:,} characters in all, and the limit is {limit:,}"
        raise ApiError(413, "body_too_large", message, "query")
    call.log_inputs(len(documents), query)
    return await _run(call, instance, instance.request("rerank"), [(query, text) for text in documents], truncate)


def best_first(result: Rows) -> list[int]:
    """The indices of reranked documents. Logits set the order, since scores can round to a tie."""
    order: list[int] = np.argsort(-result.rows[:, 0], kind="stable").tolist()
    return order


def vectors(result: Rows, width: int, *, normalize: bool) -> Array:
    """The first `width` components of each row, as little-endian float32."""
    rows: Array = np.ascontiguousarray(result.rows[:, :width], "<f4")
    if normalize:
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows


async def serialize(build: Callable[[], object], result: Rows) -> bytes:
    """The JSON of the response that `build` makes from `result`."""
    if result.rows.size <= _MAX_NUMBERS_ON_THE_LOOP:
        return to_json(build())
    return await asyncio.to_thread(lambda: to_json(build()))


def _require_special_tokens(instance: Instance, sequences: list[list[int]]) -> None:
    """Some clients send ids from OpenAI's tokenizer, whatever the model. Those in its range would embed as noise."""
    opening, closing = instance.opening_ids, instance.closing_ids
    for index, ids in enumerate(sequences):
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            ends = " and ".join(
                f"{verb} {own}" for verb, own in (("begin with", opening), ("end with", closing)) if own
            )
            raise invalid(
                "input",
                f"input {index} lacks this model's special tokens, so its ids may be another tokenizer's: they must "
                f"{ends}, without padding. Send texts instead; LangChain's OpenAIEmbeddings does so with "
                "check_embedding_ctx_length=False",
            )


async def _run(call: Call, instance: Instance, request: Request, inputs: list[Any], truncate: bool) -> Rows:
    result = await instance.run(request, inputs)
    call.entry.input_tokens = sum(result.lengths)
    if not truncate and any(result.cut):
        limit = instance.model.max_length
        message = f"input {result.cut.index(True)} has over {limit} tokens, the model's limit, and truncate is false"
        raise ApiError(400, "context_length_exceeded", message)
    return result
