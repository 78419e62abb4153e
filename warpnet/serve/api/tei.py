"""The routes of Hugging Face's text-embeddings-inference (TEI), such as `/embed`, `/rerank` and `/predict`."""

import asyncio
from typing import Any

import numpy as np

from warpnet import __version__
from warpnet.core.dtypes import Array
from warpnet.serve.api import encoding
from warpnet.serve.api.tei_bodies import TeiEmbedRequest, TeiPredictRequest, TeiRerankRequest, TeiTokensRequest
from warpnet.serve.errors import ApiError
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.wire import to_json
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.settings import Settings
from warpnet.tasks.encode import scores

_MAX_TOKEN_NUMBERS = 1 << 25  # in a response of /embed_all, at about 12 bytes each


def _sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities


_FUNCTIONS: dict[str, scores.Activation] = {"sigmoid": _sigmoid, "softmax": scores.softmax, "none": scores.identity}


async def embed(call: Call, body: TeiEmbedRequest) -> bytes:
    """A vector for each input."""
    instance = call.admit()
    width = body.dimensions or instance.model.dimension
    request = instance.request("vectors", body.prompt_name)
    if not body.normalize:
        request = request._replace(output="vectors")  # not "unit vectors", which a Normalize module asks for
    result = await encoding.run_inputs(call, instance, request, body.inputs, body.truncate)
    return await encoding.serialize(lambda: encoding.vectors(result, width, normalize=body.normalize), result)


async def embed_all(call: Call, body: TeiTokensRequest) -> bytes:
    """For each input, a vector for each of its tokens."""
    instance = call.admit()
    request = await instance.in_thread(lambda: instance.token_request("tokens", body.prompt_name), 0)
    tokens, most = sum(instance.estimate_tokens(body.inputs)), _MAX_TOKEN_NUMBERS // request.width
    if tokens > most and len(body.inputs) > 1:
        message = f"inputs has about {tokens:,} tokens and a response holds {most:,} vectors; send several requests"
        raise ApiError(400, "too_many_inputs", message, "inputs")
    result = await encoding.run_inputs(call, instance, request, body.inputs, body.truncate)
    return await asyncio.to_thread(to_json, list(result.rows))


async def embed_sparse(call: Call, body: TeiTokensRequest) -> bytes:
    """For each input, the token ids that have a weight."""
    instance = call.admit()
    request = await instance.in_thread(lambda: instance.token_request("sparse", body.prompt_name), 0)
    result = await encoding.run_inputs(call, instance, request, body.inputs, body.truncate)

    def build() -> bytes:
        return to_json([[{"index": token, "value": np.float32(row[token])} for token in row] for row in result.rows])

    return await asyncio.to_thread(build)


async def rerank(call: Call, body: TeiRerankRequest) -> bytes:
    """The texts, best first. A score is the logit's sigmoid, whatever activation the model was saved with."""
    result = await encoding.run_rerank(call, call.admit(), body.query, body.texts, body.truncate)
    values = result.rows if body.raw_scores else _sigmoid(result.rows)
    ranks = [{"index": index, "score": values[index, 0]} for index in encoding.best_first(result)]
    if body.return_text:
        for rank in ranks:
            rank["text"] = body.texts[rank["index"]]
    return to_json(ranks)


async def predict(call: Call, body: TeiPredictRequest) -> bytes:
    """The labels of one input, best first, or a list of them for a batch."""
    instance = call.admit()
    labels = instance.model.labels
    parameters = body.parameters
    if body.raw_scores:
        activation = _FUNCTIONS["none"]
    elif parameters and parameters.function_to_apply:
        activation = _FUNCTIONS[parameters.function_to_apply]
    else:
        activation = instance.activation("classify")
    request = instance.request("logits")
    result = await encoding.run_inputs(call, instance, request, body.texts_and_pairs(), body.truncate)

    def build() -> object:
        ranked = scores.ranked(result.rows, activation, labels, parameters.top_k if parameters else None)
        rows = [[{"label": label, "score": score} for label, score in row.items()] for row in ranked]
        # huggingface_hub always sends `parameters`, and expects a batch even for one text.
        return rows if body.is_batch or parameters else rows[0]

    return await encoding.serialize(build, result)


def info(served: ServedModel, settings: Settings) -> dict[str, Any]:
    """A model and the server's limits, under TEI's names."""
    instance = served.instance
    model = instance.model
    model_type: dict[str, object]
    if model.labels:
        names = {
            "id2label": {str(index): label for index, label in enumerate(model.labels)},
            "label2id": {label: index for index, label in enumerate(model.labels)},
        }
        model_type = {"reranker" if "rerank" in instance.tasks else "classifier": names}
    elif instance.tasks[0] == "embed_sparse":
        model_type = {"embedding": {"pooling": "splade"}}
    else:
        model_type = {"embedding": {"dimension": model.dimension}}
    return {
        "model_id": served.name,
        "served_model_name": served.name,
        "model_dtype": model.dtype,
        "model_type": model_type,
        "max_concurrent_requests": served.max_queue,
        "max_input_length": model.max_length,
        "max_batch_tokens": instance.batcher.max_tokens,
        "max_client_batch_size": settings.max_inputs,
        "auto_truncate": False,
        "version": __version__,
    }
