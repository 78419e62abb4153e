"""`/tag`, `/answer` and `/fill_mask`, which run an encoder's heads for tokens."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from warpnet.serve.api.inputs import Texts
from warpnet.serve.errors import ApiError, invalid
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.schema import OptionalText, Schema
from warpnet.serve.http.wire import to_json
from warpnet.serve.runtime.instance import TokenTask

_MAX_CHARACTERS = 100_000  # of one text. It is never cut, and other requests wait while its windows run


class TagRequest(Schema):
    """Texts in which to find entities."""

    model: OptionalText = None
    input: Texts
    aggregation: Literal["simple", "first", "max", "average"] = Field(
        "simple", description="one of simple, first, max, average"
    )


class AnswerRequest(Schema):
    """Questions, and the contexts that hold their answers. One of either goes with each of the other."""

    model: OptionalText = None
    question: Texts
    context: Texts
    max_answer_tokens: Annotated[int, Field(ge=1, description="an integer of at least 1")] = 15


class FillMaskRequest(Schema):
    """Texts that hold the model's mask token."""

    model: OptionalText = None
    input: Texts
    top_k: Annotated[int, Field(ge=1, le=100, description="an integer from 1 to 100")] = 5


async def tag(call: Call, body: TagRequest) -> bytes:
    """Each text's entities, with their offsets in characters."""
    _require_short("input", body.input)
    return await _respond(call, TokenTask("tag", body.aggregation), body.input, lambda found: {"entities": found})


async def answer(call: Call, body: AnswerRequest) -> bytes:
    """The span of each context that best answers its question."""
    questions, contexts = body.question, body.context
    _require_short("question", questions)
    _require_short("context", contexts)
    if len(questions) == 1:
        questions = questions * len(contexts)
    elif len(contexts) == 1:
        contexts = contexts * len(questions)
    if len(questions) != len(contexts):
        message = f"there are {len(questions):,} questions and {len(contexts):,} contexts; send one, or one for each"
        raise invalid("context", message)
    size, limit = sum(map(len, questions + contexts)), call.state.settings.max_body
    if size > limit:
        message = f"the pairs of a question and a context have {size:,} characters in all, and the limit is {limit:,}"
        raise ApiError(413, "body_too_large", message, "context")
    pairs = list(zip(questions, contexts, strict=True))
    return await _respond(call, TokenTask("answer", body.max_answer_tokens), pairs, dict)


async def fill_mask(call: Call, body: FillMaskRequest) -> bytes:
    """The likeliest tokens for each mask of each text."""
    _require_short("input", body.input)
    return await _respond(call, TokenTask("fill_mask", body.top_k), body.input, lambda masks: {"masks": masks})


def _require_short(field: str, texts: list[str]) -> None:
    for index, text in enumerate(texts):
        if len(text) > _MAX_CHARACTERS:
            message = f"{field} {index} has {len(text):,} characters, and the limit is {_MAX_CHARACTERS:,}; divide it"
            raise ApiError(400, "context_length_exceeded", message, field)


async def _respond(call: Call, task: TokenTask, inputs: list[Any], fields: Callable[[Any], dict[str, Any]]) -> bytes:
    instance = call.admit()
    call.log_inputs(len(inputs), inputs[0])
    result = await instance.run_task(task, inputs)
    tokens = call.entry.input_tokens = sum(result.lengths)

    def build() -> bytes:
        data = [{"index": index, **fields(row)} for index, row in enumerate(result.rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return to_json({"model": call.served.name, "data": data, "usage": usage})

    return await asyncio.to_thread(build)
