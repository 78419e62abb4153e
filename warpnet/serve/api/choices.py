"""One of a request's replies, as the request wants it shown."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from itertools import groupby
from typing import Any

from warpnet.serve.api.logprobs import Place, PlaceReader
from warpnet.tasks.generate.generator import Generator
from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.generation import Delta, Generation


class Reasoning(Enum):
    """Where a reply's reasoning goes."""

    IN_CONTENT = "the reply is not divided at all"
    SEPARATE = "a field of its own"
    HIDDEN = "nowhere"


class Choice:
    """It is made before its reply, whose callbacks name it. `echo` is the prompt's text, if that is to be shown."""

    reply: Reply
    result: Generation
    """Set by `finish`."""

    def __init__(self, index: int, generator: Generator, reasoning: Reasoning, echo: str | None) -> None:
        self.index, self._generator, self._reasoning, self._echo = index, generator, reasoning, echo
        self.length = 0
        """The tokens, with the prompt's, whose text has reached the event loop."""
        self._unsent_echo, self._reasoning_text = echo or "", ""
        self._places: PlaceReader | None = None

    def shown(self, deltas: Sequence[Any]) -> list[Delta]:
        """The deltas to send, with neighbouring texts of one kind joined. An undivided reply's come as texts."""
        if self._reasoning is Reasoning.IN_CONTENT:
            return [Delta(content="".join(deltas))]
        shown: list[Delta] = []
        for kind, run in groupby(deltas, _kind):
            if kind == "call":
                shown += run
            elif kind == "content":
                shown.append(Delta(content="".join(delta.content for delta in run)))
            elif self._reasoning is Reasoning.SEPARATE:
                shown.append(Delta(reasoning="".join(delta.reasoning for delta in run)))
        return shown

    def take_echo(self) -> str:
        """The prompt's text the first time, if it is to be shown."""
        echo, self._unsent_echo = self._unsent_echo, ""
        return echo

    def take_logprobs(self) -> list[Place] | None:
        """Those that have come since the last call, or None if the request wants none."""
        if self.reply.request.score_from is None:
            return None
        self._places = self._places or PlaceReader(self._generator, self.reply, self._echo)
        return self._places.take(self.length)

    def finish(self) -> None:
        """Take the result of a reply that has ended, or raise its error."""
        self.result = result = self.reply.result()
        self._reasoning_text = result.reasoning or ""
        if self._reasoning is Reasoning.IN_CONTENT:
            self.result = replace(result, content=result.text, reasoning=None)
        elif self._reasoning is Reasoning.HIDDEN:
            self.result = replace(result, reasoning=None)

    def count_reasoning_tokens(self) -> int:
        """After `finish`: the tokens in the text of the reasoning, without its markers."""
        text = self._reasoning_text
        return len(self._generator.require_tokenizer().ids(text, special_tokens=False)) if text else 0


def _kind(delta: Delta) -> str:
    return "call" if delta.tool_call else "reasoning" if delta.reasoning else "content"
