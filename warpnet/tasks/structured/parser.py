"""Divides a reply into reasoning, content and tool calls as it is written, with the same result however it is split."""

import json
import random
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any

import regex

from warpnet.tasks.generation import Delta, ToolCall
from warpnet.tasks.structured import values
from warpnet.tasks.structured.controls import ControlTokens
from warpnet.tasks.structured.response_template import CONTENT, REASONING, TOOL_CALLS, Field, Marker, ResponseTemplate

_LOOKBEHIND = 64  # characters that stay in the buffer once they are read, so that `^` matches only at the real start
_ID_SIZE = 9  # letters and digits; Mistral's chat templates refuse any other id
_RANDOM = random.SystemRandom()


class _Text:
    """The content or the reasoning. White space at either end is dropped if a marker is next to it."""

    def __init__(self) -> None:
        self.held = ""
        self._is_empty, self._after_marker = True, False

    def write(self, text: str) -> str:
        """The text that is now certain."""
        text = self.held + (text.lstrip() if self._is_empty and self._after_marker else text)
        certain = text.rstrip()
        self.held = text[len(certain) :]
        if certain:
            self._is_empty = self._after_marker = False
        return certain

    def mark(self, join: str) -> None:
        """Note a marker. If no white space parts the texts around it, `join` will."""
        self.held = "" if self._is_empty else self.held or join
        self._after_marker = True

    def finish(self) -> str:
        return "" if self._after_marker else self.held


class Parser:
    """One reply. `lead` is the part of the assistant's turn that the prompt holds, which may open a field.

    Only fields of the given `roles` are looked for. `schemas` are the tools' parameters, by name.
    """

    def __init__(
        self,
        template: ResponseTemplate,
        controls: ControlTokens,
        lead: str,
        roles: Collection[str],
        schemas: Mapping[str, Mapping[str, Any]],
        emit: Callable[[Delta], object],
    ) -> None:
        self._controls, self._schemas, self._emit = controls, schemas, emit
        fields = [field for field in template.fields if field.role in roles]
        self._between = next((field for field in fields if field.open is None), None)
        self._openings: list[tuple[Marker, Field | None]] = [(field.open, field) for field in fields if field.open]
        if self._between and self._between.close:
            self._openings.append((self._between.close, None))
        self._joins = {field.role: field.join for field in fields}
        self._texts = {CONTENT: _Text(), REASONING: _Text()}
        self._buffer = lead
        self._read = 0  # how much of the buffer has been dealt with
        self._lead_end = len(lead)
        self._ordinary = ""  # the end of the text since the last control token
        self._field: Field | None = None  # the open one
        self._opened_at = -1  # the last place of an empty marker, which must not match twice
        self._end: str | None = None
        self._captures: dict[str, Any] = {}
        self._body: list[str] = []  # of a call
        self._unparsed: list[str] = []  # the same with its markers, less the prompt's part

    def add_text(self, text: str) -> None:
        """Take the text of ordinary tokens."""
        self._buffer += self._controls.escaped(text, self._ordinary)
        self._ordinary = (self._ordinary + text)[-self._controls.longest :]

    def add_spelled(self, text: str) -> None:
        """Take text in which the spelling of a control token stands for that token."""
        self._buffer += text
        self._ordinary = ""

    def advance(self) -> None:
        """Emit all that no further text can change."""
        while self._step(final=False):
            pass
        if (surplus := self._read - _LOOKBEHIND) > 0:
            self._buffer = self._buffer[surplus:]
            self._read -= surplus
            self._lead_end -= surplus
            self._opened_at -= surplus

    def finish(self, end: str | None) -> None:
        """Emit the rest. `end` spells the end token if it is a control token, and is None if the reply was cut."""
        self._end = end
        self.add_spelled(end or "")
        while self._step(final=True):
            pass
        if self._field and self._field.role == TOOL_CALLS:
            self._end_call(self._field, closed=end is not None and not self._field.close)
        for role, text in self._texts.items():
            self._emit_text(role, text.finish())

    def _step(self, *, final: bool) -> bool:
        """Read up to and through the next marker, or else as far as is certain. Return whether there was a marker."""
        buffer, start, field = self._buffer, self._read, self._field
        markers = self._openings if field is None else [(field.close, None)] if field.close else []
        certain = len(buffer)
        if not final:
            certain = min((marker.undecided_from(buffer, start) for marker, _ in markers), default=certain)
        matches = [(found, opens) for marker, opens in markers if (found := self._search(marker))]
        found, opens = min(matches, key=lambda match: (match[0].start(), -match[0].end()), default=(None, None))
        if found is None or not (final or found.start() < certain):
            self._take(self._controls.token_start(buffer, start, certain))
            return False
        self._take(found.start())
        if field and self._is_quoted(field, found):
            self._take(found.end())
        else:
            self._cross(found, opens)
        return True

    def _search(self, marker: Marker) -> regex.Match[str] | None:
        found = marker.search(self._buffer, self._read)
        if found and self._field is None and found.end() == self._opened_at:
            return marker.search(self._buffer, self._read + 1) if self._read < len(self._buffer) else None
        return found

    def _is_quoted(self, field: Field, close: regex.Match[str]) -> bool:
        """Whether a closing marker of ordinary text is only a part of a JSON string."""
        if not field.content.startswith("json") or not close[0] or self._controls.pattern.search(close[0]):
            return False
        return not field.content_args.get("string_delims") and values.ends_inside_string("".join(self._body))

    def _consume(self, end: int) -> tuple[str, str]:
        """The buffer up to `end`, as the prompt's part and the reply's."""
        text, from_prompt = self._buffer[self._read : end], max(self._lead_end - self._read, 0)
        self._read = end
        return text[:from_prompt], text[from_prompt:]

    def _take(self, end: int) -> None:
        """Give the buffer up to `end` to the open field."""
        old, new = self._consume(end)
        if (field := self._field or self._between) is None:
            return
        if field.role == TOOL_CALLS:
            self._body.append(old + new)
            self._unparsed.append(new)
            return
        if old:
            self._texts[field.role].write(self._controls.shown(old))
            self._texts[field.role].held = ""
        self._write(field.role, new)

    def _cross(self, marker: regex.Match[str], opens: Field | None) -> None:
        """Pass a marker, which closes the open field or opens another."""
        field, (_, new) = self._field, self._consume(marker.end())
        captures = {name: text for name, text in marker.groupdict().items() if text is not None}
        self._field = opens
        if field is None and not marker[0]:
            self._opened_at = self._read
        if opens and opens.role == TOOL_CALLS:
            self._captures, self._body, self._unparsed = captures, [], [new]
        elif field and field.role == TOOL_CALLS:
            self._captures |= captures
            self._unparsed.append(new)
            self._end_call(field, closed=bool(marker[0]) or self._end is not None)
        else:
            self._mark()

    def _mark(self) -> None:
        for role, text in self._texts.items():
            text.mark(self._joins.get(role, ""))

    def _end_call(self, field: Field, *, closed: bool) -> None:
        """Emit the calls in a field's text, or if it is malformed, leave it in the content."""
        shows_its_end = field.content.startswith(("json", "python"))  # where tags could lack the last arguments
        try:
            calls = self._calls(field) if closed or shows_its_end else []
        except values.MALFORMED:
            calls = []
        if not calls:
            self._write(CONTENT, "".join(self._unparsed))
            return
        self._mark()
        if any(self._unparsed):  # else the prompt held all of it
            for call in calls:
                self._emit(Delta(tool_call=call))

    def _calls(self, field: Field) -> list[ToolCall]:
        body = "".join(self._body).removesuffix(self._end or "")
        value = values.CONTENT_TYPES[field.content](body, field.content_args)
        if field.transform_each:
            value = [values.transformed(field.transform, self._captures | item) for item in value]
        elif field.transform is not None:
            value = values.transformed(field.transform, self._captures | {"content": value})
        untyped = field.content in ("xml-inline", "kv-lines")
        calls = []
        for item in value if isinstance(value, list) else [value]:
            found = values.tool_call(item, self._schemas, untyped=untyped)
            # This also refuses what JSON cannot carry: infinities, and halves of surrogate pairs.
            text = self._controls.shown(json.dumps(found, ensure_ascii=False, allow_nan=False))
            call_id = "".join(_RANDOM.choices(string.ascii_letters + string.digits, k=_ID_SIZE))
            calls.append(ToolCall(call_id, *json.loads(text.encode())))
        return calls

    def _write(self, role: str, text: str) -> None:
        self._emit_text(role, self._texts[role].write(self._controls.shown(text)))

    def _emit_text(self, role: str, text: str) -> None:
        if text:
            self._emit(Delta(content=text) if role == CONTENT else Delta(reasoning=text))
