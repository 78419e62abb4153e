"""Feeds a reply's tokens to a parser, and collects the parts of its `Generation`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from warpnet.errors import CheckpointError
from warpnet.tasks.generation import Delta, Generation, ToolCall
from warpnet.tasks.structured.controls import ControlTokens
from warpnet.tasks.structured.parser import Parser
from warpnet.tasks.text.detokenizer import IncrementalDetokenizer


class Reader:
    """One reply's parts. It reads no further than the reply's text goes, which a stop string may hold back or end.

    A streamed reply calls `add` for each token, and any reply then calls `finish`.
    """

    def __init__(
        self,
        make_parser: Callable[[Callable[[Delta], object]], Parser],
        controls: ControlTokens,
        detokenizer: IncrementalDetokenizer,
        *,
        parallel_calls: bool,
    ) -> None:
        self._deltas: list[Delta] = []
        self._parser = make_parser(self._deltas.append)
        self._controls, self._detokenizer, self._parallel_calls = controls.spellings, detokenizer, parallel_calls
        self._waiting: deque[tuple[int, str]] = deque()  # tokens with their texts, which the parser has yet to get
        self._tokens_added = self._text_fed = self._text_size = 0
        self._is_finished = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []

    def add(self, token: int, text_growth: int) -> list[Delta]:
        """The deltas that are certain after a token, with which the reply's text grew by so many characters."""
        self._tokens_added += 1
        self._text_size += text_growth
        self._waiting.append((token, self._detokenizer.add(token)))
        self._feed()
        return self._parse(self._parser.advance)

    def finish(self, tokens: Sequence[int], end_token: int | None, text: str) -> list[Delta]:
        """The last deltas of a reply, given all of it. `tokens` lacks the `end_token`, if the reply ended with one."""
        if self._is_finished:
            return []
        self._is_finished = True
        if self._tokens_added or not self._controls.keys().isdisjoint(tokens):
            self._waiting += [(token, self._detokenizer.add(token)) for token in tokens[self._tokens_added :]]
            self._text_size = len(text)
            self._feed()
        self._parser.add_text(text[self._text_fed :])
        end = None
        if end_token is not None:
            is_special = not self._detokenizer.add(end_token)  # or else it would show in the content
            end = self._controls.get(end_token, "") if is_special else ""
        return self._parse(lambda: self._parser.finish(end))

    def with_parts(self, reply: Generation) -> Generation:
        """After `finish`: the reply with its content, reasoning and calls."""
        reason = "tool_calls" if self._calls and reply.finish_reason == "stop" else reply.finish_reason
        content, reasoning = "".join(self._content), "".join(self._reasoning) or None
        return replace(reply, finish_reason=reason, content=content, reasoning=reasoning, tool_calls=self._calls)

    def _feed(self) -> None:
        while self._waiting and self._text_fed + len(self._waiting[0][1]) <= self._text_size:
            token, text = self._waiting.popleft()
            self._text_fed += len(text)
            if token not in self._controls:
                self._parser.add_text(text)
                continue
            # Before the token's own text, if it shows any, there may be the remains of an unfinished character.
            self._parser.add_text(text.removesuffix(self._controls[token]))
            self._parser.add_spelled(self._controls[token])

    def _parse(self, step: Callable[[], None]) -> list[Delta]:
        try:
            step()
        except TimeoutError as error:
            raise CheckpointError("a pattern in the tokenizer's response_template takes too long; repair it") from error
        kept = []
        for delta in self._deltas:
            if delta.tool_call and self._calls and not self._parallel_calls:
                continue
            kept.append(delta)
            self._content.append(delta.content)
            self._reasoning.append(delta.reasoning)
            self._calls += [delta.tool_call] if delta.tool_call else []
        self._deltas.clear()
        return kept
