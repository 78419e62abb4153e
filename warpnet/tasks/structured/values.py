"""Reads the text of a tool call. Whatever is malformed raises one of `MALFORMED`."""

import ast
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import regex

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, regex.error)
PATTERN_SECONDS = 5  # for one search, since a checkpoint's pattern may backtrack without end

Arguments = Mapping[str, Any]

_JSON = json.JSONDecoder(strict=False)  # models put line ends in strings unescaped
_JSON_STRING = r'"(?:\\.|[^"\\])*+"'
_WHOLE_STRINGS = regex.compile(rf'(?:[^"]++|{_JSON_STRING})*+', regex.DOTALL)
_BETWEEN_VALUES = regex.compile(r"[\s;,]*")
_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _text(text: str, args: Arguments) -> str:
    return text.strip() if args.get("strip", True) else text


def _json(text: str, args: Arguments) -> Any:
    delimited = [
        rf"{regex.escape(start)}(?P<text>.*?){regex.escape(end)}" for start, end in args.get("string_delims", ())
    ]
    bare_key = [r"(?<=[{,]\s*)(?P<text>[\w$.-]+)(?=\s*:)"] if args.get("unquoted_keys") else []
    standard = text
    if delimited or bare_key:
        # Ordinary strings are matched too, so that nothing inside them is rewritten.
        pattern = "|".join([*delimited, _JSON_STRING, *bare_key])
        standard = regex.sub(pattern, _quoted, text, flags=regex.DOTALL, timeout=PATTERN_SECONDS)
    try:
        return _JSON.decode(standard)
    except ValueError:
        if not args.get("allow_non_json"):
            raise
        return _text(text, args)


def _quoted(found: regex.Match[str]) -> str:
    return found[0] if found["text"] is None else json.dumps(found["text"], ensure_ascii=False)


def _json_values(text: str, _: Arguments) -> list[Any]:
    """Several values, or lists of them, one after another."""
    values, place = [], 0
    while (gap := _BETWEEN_VALUES.match(text, place)) and gap.end() < len(text):
        value, place = _JSON.raw_decode(text, gap.end())
        values += value if isinstance(value, list) else [value]
    return values


def _inner_value(text: str, parser: Arguments | None) -> Any:
    return CONTENT_TYPES[parser.get("name", "text")](text, parser.get("args", {})) if parser else text


def _xml_inline(text: str, args: Arguments) -> dict[str, Any]:
    tag = regex.compile(args["tag_pattern"], regex.DOTALL)
    if regex.search(r"\w", tag.sub("", text, timeout=PATTERN_SECONDS)):
        raise ValueError("there is text outside the tags")
    chosen_by = args.get("value_parser_by")
    values: dict[str, list[Any]] = {}
    for found in tag.finditer(text):
        parser = args.get("value_parser")
        if chosen_by:
            parser = chosen_by["parsers"].get(found[chosen_by["group"]], parser)
        values.setdefault(found["key"], []).append(_inner_value(found["value"], parser))
    merges = args.get("merge_duplicates")
    return {key: items if merges and len(items) > 1 else items[-1] for key, items in values.items()}


def _kv_lines(text: str, args: Arguments) -> dict[str, Any]:
    pairs = (line.partition(args.get("kv_sep", ":")) for line in text.split(args.get("line_sep", "\n")))
    parser = args.get("value_parser")
    return {_text(key, args): _inner_value(_text(value, args), parser) for key, separator, value in pairs if separator}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_CONSTANTS[node.id])


def _python_call_list(text: str, _: Arguments) -> list[dict[str, Any]]:
    """Such as `[tide(port="Oban")]`. It is parsed, never run."""
    calls: Any = ast.parse(text.strip(), mode="eval").body
    found = []
    for call in calls.elts:
        if call.args or not all(item.arg for item in call.keywords):
            raise ValueError("an argument has no name")
        arguments = {item.arg: ast.literal_eval(_JsonConstants().visit(item.value)) for item in call.keywords}
        found.append({"name": ast.unparse(call.func).replace(" ", ""), "arguments": arguments})
    return found


CONTENT_TYPES: dict[str, Callable[[str, Arguments], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "json-values": _json_values,
    "xml-inline": _xml_inline,
    "kv-lines": _kv_lines,
    "python-call-list": _python_call_list,
}


def ends_inside_string(json_text: str) -> bool:
    """Whether the start of some JSON leaves a string open."""
    return not _WHOLE_STRINGS.fullmatch(json_text)


def transformed(transform: Any, scope: Mapping[str, Any]) -> Any:
    """`transform`, with a value from `scope` in place of each text such as "{content}" or "{content.name}"."""
    if isinstance(transform, dict):
        return {key: transformed(item, scope) for key, item in transform.items()}
    if isinstance(transform, list):
        return [transformed(item, scope) for item in transform]
    if not isinstance(transform, str) or not (placeholder := _PLACEHOLDER.fullmatch(transform)):
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        value = value[key]
    return value


def tool_call(value: Any, schemas: Mapping[str, Arguments], *, untyped: bool) -> tuple[str, dict[str, Any]]:
    """The name and arguments of a call to one of the tools. `untyped` says that all values are written as text."""
    function = value["function"] if isinstance(value.get("function"), dict) else value
    name, schema = function["name"], schemas[function["name"]]
    keys = function.keys() - {"name", "type", "id"}
    if keys - {"arguments", "parameters"} or len(keys) > 1:
        raise ValueError("the arguments are not in one place")
    arguments = function[keys.pop()] if keys else {}
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    properties = schema.get("properties") or {}
    return name, {
        key: _typed(item, set(_types(properties.get(key), schema)), untyped) if isinstance(item, str) else item
        for key, item in arguments.items()
    }


def _typed(text: str, types: set[str], untyped: bool) -> Any:
    """The value that an argument's text stands for, if the schema calls for something other than a string."""
    if "string" in types:
        return None if untyped and "null" in types and text in ("null", "None") else text
    with suppress(ValueError):
        value = _CONSTANTS[text.strip()] if text.strip() in _CONSTANTS else _JSON.decode(text)
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        kind = _JSON_TYPES.get(type(value), "null")
        if kind in types or (kind == "integer" and "number" in types):
            return value
    return text


def _types(schema: Any, root: Arguments) -> Iterator[str]:
    """The JSON types that a schema names."""
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        declared = schema.get("type", [])
        yield from [declared] if isinstance(declared, str) else declared
        values = [schema["const"]] if "const" in schema else schema.get("enum", [])
        yield from (_JSON_TYPES.get(type(value), "null") for value in values)
        if schema.get("nullable"):
            yield "null"
        pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, [])]
        target: Any = root if "$ref" in schema else None
        for key in schema.get("$ref", "").split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        pending.append(target)
