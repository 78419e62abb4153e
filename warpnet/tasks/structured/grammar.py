"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re

import llguidance

from warpnet.tasks.structured.controls import ControlTokens
from warpnet.tasks.structured.formats import Format
from warpnet.tasks.structured.options import Json, Structure

# At most one space after a separator, or a model could write white space until its reply is cut.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}


def answer_rule(structure: Structure) -> str:
    """The content that the options allow."""
    if structure.json_schema is not None:
        return _json_rule(structure.json_schema)
    if structure.regex is not None:
        return f"/{llguidance.regex_to_lark(structure.regex, 'd')}/" if structure.regex else '""'
    return "CHOICE\nCHOICE: " + " | ".join(map(_quoted, structure.choices))


def arguments_rule(parameters: Json) -> str:
    """A tool's arguments. Those that the schema does not list are ruled out, unless it says that there may be some."""
    listed, required = parameters.get("properties", {}), parameters.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    closed = complete and not _ADD_PROPERTIES & parameters.keys() and ("properties" in parameters or not parameters)
    return _json_rule({**parameters, "type": "object"} | ({"additionalProperties": False} if closed else {}))


def chat_grammar(structure: Structure, form: Format, controls: ControlTokens, reasoning: str) -> str:
    """A whole reply. `reasoning` is "open" if the prompt has begun it, "optional", or "none"."""

    def literal(text: str) -> str:
        parts = filter(None, re.split(f"({controls.pattern.pattern})", text))
        return " ".join(f"<[{controls.ids[part]}]>" if part in controls.ids else _quoted(part) for part in parts)

    rules, endings = {}, []
    if not structure.required:
        rules["answer"] = answer_rule(structure)
        endings.append(f"{literal(form.before_answer)} answer")
    if structure.tools:
        (before, after), schemas, calls = form.call, structure.parameters, []
        for place, name in enumerate(structure.required or schemas):
            rules[f"arguments_{place}"] = arguments_rule(schemas[name])
            calls.append(f"{literal(before.replace('NAME', name))} arguments_{place} {literal(after)}")
        rules["call"] = " | ".join(calls)
        repeats = structure.parallel_calls and form.between_calls is not None
        endings.append(f"call ({literal(form.between_calls or '')} call)*" if repeats else "call")
    start = ""
    if form.reasoning and reasoning != "none":
        opening, closing = form.reasoning
        if controls.pattern.search(closing):
            rules["thought"] = f"/(?s:.+)/? {literal(closing)}"
        else:
            rules["thought[lazy]"] = f"/(?s:.*)/ {_quoted(closing)}"
        rest = "thought " + (literal(form.after_reasoning) or r"/\n{1,2}/?")
        start = rest if reasoning == "open" else f"({literal(opening)} {rest})?"
    return "\n".join([f"start: {start} ({' | '.join(endings)})", *(f"{name}: {rule}" for name, rule in rules.items())])


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _quoted(text: str) -> str:
    return json.dumps(text)
