"""One of a request's replies, as the request wants it shown."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from itertools import groupby

from warpnet.tasks.generate.replies import Reply
from warpnet.tasks.generation import Delta, Generation
from warpnet.tasks.text.tokenizer import Tokenizer


class Reasoning(Enum):
    """Where a reply's reasoning goes."""

    IN_CONTENT = "the reply is not divided at all"
    SEPARATE = "a field of its own"
    HIDDEN = "nowhere"


class Choice:
    """`reply` is set once it is prepared, and `result` by `finish`."""

    reply: Reply
    result: Generation

    def __init__(self, index: int, reasoning: Reasoning, tokenizer: Tokenizer) -> None:
        self.index, self._reasoning, self._tokenizer = index, reasoning, tokenizer
        self._reasoning_text = ""

    def count_reasoning_tokens(self) -> int:
        """After `finish`: the tokens in the text of the reasoning, without its markers."""
        return len(self._tokenizer.ids(self._reasoning_text, special_tokens=False)) if self._reasoning_text else 0

    def shown(self, deltas: Sequence[Delta]) -> list[Delta]:
        """The deltas to send, with neighbouring texts of one kind joined."""
        shown: list[Delta] = []
        for (is_call, is_reasoning), run in groupby(
            deltas, lambda delta: (bool(delta.tool_call), bool(delta.reasoning))
        ):
            if is_call:
                shown += run
            elif not is_reasoning:
                shown.append(Delta(content="".join(delta.content for delta in run)))
            elif self._reasoning is Reasoning.SEPARATE:
                shown.append(Delta(reasoning="".join(delta.reasoning for delta in run)))
        return shown

    def finish(self) -> None:
        """Take the result of a reply that has ended, or raise its error."""
        self.result = result = self.reply.result()
        self._reasoning_text = result.reasoning or ""
        if self._reasoning is Reasoning.IN_CONTENT:
            self.result = replace(result, content=result.text, reasoning=None)
        elif self._reasoning is Reasoning.HIDDEN:
            self.result = replace(result, reasoning=None)
