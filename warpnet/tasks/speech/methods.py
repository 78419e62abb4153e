"""The part of `Model` that transcribes. It imports the rest on first use, so that other models start sooner."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warpnet.errors import UnsupportedError
from warpnet.tasks.arguments import flag
from warpnet.tasks.encode.pipeline import progress_bar

if TYPE_CHECKING:
    from warpnet.tasks.speech.transcriber import Transcriber


class Transcribing:
    """The methods of a speech model."""

    _transcriber: Transcriber | None = None

    @property
    def can_transcribe(self) -> bool:
        """Whether the model turns speech into text."""
        return self._transcriber is not None

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        prompt: str | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        sequential: bool | None = None,
        progress: bool | None = None,
    ) -> Any:
        """The `Transcription` of a path, a file's bytes, an open file or 16 kHz float samples; a list for a collection.

        `language` is detected unless it is given, and `translate` gives English. `timestamps` divides the segments by
        phrase. `prompt` shows the model names and spellings. `temperature` and `max_new_tokens` apply to each window of
        30 seconds. Over two minutes, a recording is cut at pauses and its windows go together, unless `sequential`.
        """
        from warpnet.tasks.media.audio import Audio, is_one_recording

        transcriber, single = self._require_transcriber(), is_one_recording(audio)
        chosen = language, translate, timestamps, prompt, temperature, max_new_tokens, sequential
        options, shown = transcriber.settings.choose(*chosen), None if progress is None else flag("progress", progress)
        inputs = [Audio(source, index) for index, source in enumerate([audio] if single else audio)]
        lengths = [each.seconds for each in inputs if each.seconds]
        with progress_bar(int(sum(lengths)) if len(lengths) == len(inputs) else None, shown, " s of audio") as advance:
            results = transcriber.transcribe(inputs, options, advance)
        return results[0] if single else results

    def _require_transcriber(self) -> Transcriber:
        if self._transcriber is None:
            raise UnsupportedError(f"{self!r} is not a speech model; load one such as openai/whisper-large-v3-turbo")
        return self._transcriber
