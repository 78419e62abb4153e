"""`/v1/audio/transcriptions` and `/v1/audio/translations`, as OpenAI's clients send them."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema

from warpnet.errors import InputError
from warpnet.serve.errors import invalid
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.schema import MustBe, OptionalText, Schema
from warpnet.serve.http.wire import to_json
from warpnet.tasks.speech.languages import NAMES
from warpnet.tasks.transcription import Transcription

_PLAIN = b"text/plain; charset=utf-8"
_CONTENT_TYPES = {"text": _PLAIN, "srt": _PLAIN, "vtt": b"text/vtt; charset=utf-8"}


def _require_file(value: object) -> object:
    if not hasattr(value, "read"):
        raise MustBe("an uploaded file, as from curl -F file=@talk.mp3")
    return value


class AudioRequest(Schema):
    """A form with a recording."""

    no_op_values = {"stream": ("false", "False"), "chunking_strategy": ("auto",)}

    file: Annotated[
        Any,
        AfterValidator(_require_file),
        WithJsonSchema({"type": "string", "format": "binary"}),
        Field(description="an audio file"),
    ]
    model: OptionalText = None
    language: OptionalText = None
    prompt: OptionalText = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = Field(
        "json", description="one of json, verbose_json, text, srt, vtt"
    )
    temperature: float = Field(0, ge=0, le=1, strict=False, description="a number from 0 to 1")
    timestamp_granularities: list[Literal["segment"]] | Literal["segment"] = Field(
        "segment", description="segment, since words have no timestamps here"
    )


class _Segment(BaseModel):
    id: int
    start: float
    end: float
    text: str


class _Usage(BaseModel):
    type: Literal["duration"]
    seconds: int


class AudioResponse(BaseModel):
    """The words of a recording. The fields after `usage` come with verbose_json."""

    text: str
    usage: _Usage
    task: Literal["transcribe", "translate"] | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[_Segment] | None = None


async def transcribe(call: Call, body: AudioRequest) -> bytes:
    """A recording's words."""
    return await _respond(call, body, "transcribe")


async def translate(call: Call, body: AudioRequest) -> bytes:
    """A recording's words, in English."""
    return await _respond(call, body, "translate")


async def _respond(call: Call, body: AudioRequest, task: str) -> bytes:
    instance, form = call.admit(), body.response_format
    call.log_inputs(1, "an audio file")
    options = instance.transcriber().settings.choose(
        language=body.language,
        translate=task == "translate",
        timestamps=form not in ("json", "text"),
        prompt=body.prompt,
        temperature=body.temperature or None,  # to OpenAI's clients, 0 allows retries
    )
    try:
        result = await instance.transcribe(body.file, options)
    except InputError as error:
        raise invalid("file", f"the file {getattr(error, 'reason', error)}") from None
    if form not in _CONTENT_TYPES:
        return to_json(_as_json(result, task, verbose=form == "verbose_json"))
    call.content_type = _CONTENT_TYPES[form]
    return (result.to_srt() if form == "srt" else result.to_vtt() if form == "vtt" else f"{result.text}\n").encode()


def _as_json(result: Transcription, task: str, *, verbose: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"text": result.text, "usage": {"type": "duration", "seconds": math.ceil(result.duration)}}
    if not verbose:
        return fields
    language = NAMES.get(result.language or "", result.language)
    segments = [{"id": index, **segment._asdict()} for index, segment in enumerate(result.segments)]
    return fields | {"task": task, "language": language, "duration": result.duration, "segments": segments}
