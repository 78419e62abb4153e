"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from functools import partial

import llguidance

from warpnet.tasks.structured.controls import ControlTokens
from warpnet.tasks.structured.formats import Format
from warpnet.tasks.structured.options import Json, Structure
from warpnet.tasks.structured.schemas import enforceable, require_keywords

# At most one space after a separator, or a model could write white space until its reply is cut.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
_ANY_TEXT = "/(?s:.+)/"
_JSON_CALL = r'/\s*\{\s*"(name|type)"(?s:.*)/'


def answer_rule(structure: Structure) -> str:
    """The content that the options allow."""
    if structure.json_schema is not None:
        require_keywords(structure.json_schema)
        return _json_rule(structure.json_schema)
    if structure.regex is not None:
        return f"/{llguidance.regex_to_lark(structure.regex, 'd')}/" if structure.regex else '""'
    return "CHOICE\nCHOICE: " + " | ".join(map(_quoted, structure.choices))


def arguments_rule(parameters: Json) -> str:
    """A tool's arguments. Those that the schema does not list are ruled out, unless it says that there may be some."""
    require_keywords(parameters)
    listed, required = parameters.get("properties", {}), parameters.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    closed = complete and not _ADD_PROPERTIES & parameters.keys() and ("properties" in parameters or not parameters)
    return _json_rule({**parameters, "type": "object"} | ({"additionalProperties": False} if closed else {}))


def chat_grammar(structure: Structure, form: Format, controls: ControlTokens, reasoning: str) -> str:
    """A whole reply. `reasoning` is "open" if the prompt has begun it, "optional", or "none"."""
    literal, rules, endings = partial(_literal, controls), {}, []
    if structure.allows_free_text:
        is_json = form.call[0].startswith("{")  # then only its first key tells a call from an answer
        rules["ANSWER"] = f"{_ANY_TEXT} & ~{_JSON_CALL}" if is_json else _ANY_TEXT
        endings.append(f"{literal(form.before_answer)} ANSWER?")
    elif not structure.required:
        rules["answer"] = answer_rule(structure)
        endings.append(f"{literal(form.before_answer)} answer")
    if structure.tools:
        rules |= _call_rules(structure, form, controls)
        endings.append("calls")
    start = ""
    if form.reasoning and reasoning != "none":
        opening, closing = form.reasoning
        rules |= _text_until("thought", closing, controls)
        rest = "thought " + (literal(form.after_reasoning) or r"/\n{1,2}/?")
        start = rest if reasoning == "open" else f"({literal(opening)} {rest})?"
    return "\n".join([f"start: {start} ({' | '.join(endings)})", *(f"{name}: {rule}" for name, rule in rules.items())])


def _call_rules(structure: Structure, form: Format, controls: ControlTokens) -> dict[str, str]:
    """The rule `calls` and its parts. In it, `call` begins after the opening, which may end some free text."""
    literal, opening = partial(_literal, controls), form.call_openings[0]
    before, after = form.call[0].removeprefix(opening), form.call[1]
    schemas, held, rules, calls = structure.parameters, structure.held_tools, {}, []
    for place, name in enumerate(structure.required or schemas):
        rules[f"arguments_{place}"] = arguments_rule(schemas[name]) if name in held else _json_rule({"type": "object"})
        calls.append(f"{literal(before.replace('NAME', name))} arguments_{place} {literal(after)}")
    rules["call"] = " | ".join(calls)
    if structure.allows_free_text and form.text_before_calls:
        rules |= _text_until("opening", opening, controls)
    else:
        rules["opening"] = " | ".join(map(literal, form.call_openings if structure.allows_free_text else [opening]))
    rules["calls"] = "opening call"
    if structure.parallel_calls and form.between_calls is not None:
        rules["calls"] += f" ({literal(form.between_calls + opening)} call)*"
    return rules


def _text_until(name: str, marker: str, controls: ControlTokens) -> dict[str, str]:
    """A rule for any text, up to and with the first `marker`."""
    if controls.pattern.search(marker):
        return {name: f"{_ANY_TEXT}? {_literal(controls, marker)}"}
    return {f"{name}[lazy]": f"/(?s:.*)/ {_quoted(marker)}"}


def _literal(controls: ControlTokens, text: str) -> str:
    parts = filter(None, re.split(f"({controls.pattern.pattern})", text))
    return " ".join(f"<[{controls.ids[part]}]>" if part in controls.ids else _quoted(part) for part in parts)


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps({**enforceable(schema), 'x-guidance': _JSON_STYLE})}"


def _quoted(text: str) -> str:
    return json.dumps(text)
