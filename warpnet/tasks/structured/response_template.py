"""Compiles a `response_template`: the fields of a reply, each with the markers around it and a type of content."""

import json
from typing import Any, NamedTuple

import regex

from warpnet.checkpoint import Config
from warpnet.tasks.structured.values import CONTENT_TYPES, PATTERN_SECONDS

CONTENT, REASONING, TOOL_CALLS = "content", "reasoning", "tool_calls"

_ROLES = {CONTENT: CONTENT, TOOL_CALLS: TOOL_CALLS} | dict.fromkeys(
    (REASONING, "reasoning_content", "thinking"), REASONING
)
_TEMPLATE_KEYS = ("version", "defaults", "fields", "start_anchor", "start_anchor_pattern")
_FIELD_KEYS = (
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
)


class Marker:
    """A pattern to find in a text that is still growing."""

    def __init__(self, pattern: str, literal: str | None) -> None:
        self.literal = literal
        """A text that matches, unless the marker is a regular expression."""
        self._pattern = regex.compile(pattern, regex.DOTALL)
        # This never matches whole, so it matches in part just where `pattern` looks at the end of the text.
        # The newline is for `$`, which also matches before a final one.
        self._probe = regex.compile(rf"(?>{pattern})\n?.(*FAIL)", regex.DOTALL)

    def search(self, text: str, start: int) -> regex.Match[str] | None:
        """The first match from `start` on."""
        return self._pattern.search(text, start, timeout=PATTERN_SECONDS)

    def undecided_from(self, text: str, start: int) -> int:
        """The first place at which more text could make, change or undo a match."""
        found = self._probe.search(text, start, partial=True, timeout=PATTERN_SECONDS)
        return found.start() if found else len(text)

    def text_after_last(self, text: str) -> str:
        """What follows the last match; nothing if there is none."""
        ends = [found.end() for found in self._pattern.finditer(text, timeout=PATTERN_SECONDS)]
        return text[ends[-1] :] if ends else ""


class Field(NamedTuple):
    """A kind of region in a reply. The one without an `open` marker takes the text between the others."""

    role: str
    open: Marker | None
    close: Marker | None
    content: str
    content_args: dict[str, Any]
    join: str
    transform: Any
    transform_each: bool


class ResponseTemplate:
    """It raises `CheckpointError` or `UnsupportedError` for a description that it cannot follow."""

    def __init__(self, description: Config) -> None:
        _refuse_other_keys(description, _TEMPLATE_KEYS)
        if description.integer("version", 1) != 1:
            raise description.unsupported("version", "it reads version 1")
        if not (anchor := _marker(description, "start_anchor")):
            raise description.invalid("start_anchor", "the text that begins the assistant's turn")
        self.anchor = anchor
        fields = description.section("fields")
        self.fields = [_field(fields, name) for name in fields.values]
        if not self.fields or sum(field.open is None for field in self.fields) > 1:
            raise description.invalid("fields", "one or more fields, at most one of which lacks 'open'")
        self._spelling = json.dumps(fields.values, ensure_ascii=False).replace("\\", "")

    def mentions(self, token: str, *, special: bool) -> bool:
        """Whether an added token may be part of a marker. A pattern may spell a special one in pieces."""
        if special:
            return all(word in self._spelling for word in regex.findall(r"\w+", token))
        return bool(regex.fullmatch(r"[^\w\s].*\w.*[^\w\s]", token)) and token in self._spelling


def _field(fields: Config, name: str) -> Field:
    if not (role := _ROLES.get(name.partition("/")[0])):
        raise fields.unsupported(name, f"a reply has only {', '.join(_ROLES)}")
    field = fields.section(name)
    _refuse_other_keys(field, _FIELD_KEYS)
    content = field.choice("content", CONTENT_TYPES if role == TOOL_CALLS else ("text",), "text")
    if role != TOOL_CALLS and "transform" in field:
        raise field.unsupported("transform", "only tool calls are transformed")
    opening = _marker(field, "open")
    if role == TOOL_CALLS and not opening:
        raise field.invalid("open", "the text that begins a call")
    return Field(
        role,
        opening,
        _marker(field, "close"),
        content,
        dict(field.section("content_args").values),
        field.text("join", ""),
        field.values.get("transform"),
        field.flag("transform_each", False),
    )


def _marker(section: Config, key: str) -> Marker | None:
    if f"{key}_pattern" in section:
        try:
            return Marker(section.text(f"{key}_pattern"), None)
        except regex.error as error:
            raise section.invalid(f"{key}_pattern", f"a regular expression ({error})") from error
    if key not in section:
        return None
    literals = [section.text(key)] if isinstance(section.values[key], str) else section.texts(key)
    if not literals or not all(literals):
        raise section.invalid(key, "a text or a list of texts, none of them empty")
    return Marker("|".join(map(regex.escape, sorted(literals, key=len, reverse=True))), literals[0])


def _refuse_other_keys(section: Config, known: tuple[str, ...]) -> None:
    for key in section.values:
        if key not in known:
            raise section.unsupported(key, f"it reads {', '.join(known)}")
