"""Checks the options that give a reply its structure, before any work is done."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from warpnet.errors import InputError, InputTypeError
from warpnet.tasks.arguments import flag

STRUCTURE_NAMES = ("tools", "tool_choice", "parallel_tool_calls", "json_schema", "regex", "choices")
MAX_TOOLS = 128
MAX_JSON_CHARACTERS = 200_000  # of a schema, a list of tools or a list of choices
MAX_REGEX_CHARACTERS = 10_000

Json = dict[str, Any]

_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SCHEMA_KEYS = {"parameters", "input_schema", "inputSchema"}  # OpenAI's, Anthropic's and MCP's


class Structure(NamedTuple):
    """One call's options. At most one of `json_schema`, `regex` and `choices` is set."""

    tools: tuple[Json, ...] = ()
    """Those that the model is shown, in OpenAI's form."""
    required: tuple[str, ...] = ()
    """The names of the tools, one of which must be called."""
    parallel_calls: bool = True
    json_schema: Json | None = None
    regex: str | None = None
    choices: tuple[str, ...] = ()

    @property
    def constrains_answer(self) -> bool:
        """Whether the content has a given form."""
        return self.json_schema is not None or self.regex is not None or bool(self.choices)

    @property
    def allows_free_text(self) -> bool:
        """Whether the reply may be any text."""
        return not (self.constrains_answer or self.required)

    @property
    def held_tools(self) -> tuple[str, ...]:
        """The names of the tools whose arguments are held to their schemas."""
        functions = [tool["function"] for tool in self.tools]
        return self.required or tuple(
            each["name"] for each in functions if self.constrains_answer or each.get("strict")
        )

    @property
    def is_constrained(self) -> bool:
        """Whether some tokens are ruled out."""
        return self.constrains_answer or bool(self.held_tools)

    @property
    def parameters(self) -> dict[str, Json]:
        """Each tool's JSON schema, by its name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}


def read_structure(given: Mapping[str, Any]) -> Structure:
    """The structure that a call's options ask for. `given` has none whose value is None."""
    if len(forms := [name for name in ("json_schema", "regex", "choices") if name in given]) > 1:
        raise InputError(f"{' and '.join(forms)} each give the reply's form; pass only one")
    tools = _tools(given.get("tools", []))
    names = tuple(tool["function"]["name"] for tool in tools)
    choice = _tool_choice(given.get("tool_choice", "auto"), names)
    parallel = flag("parallel_tool_calls", given.get("parallel_tool_calls", True))
    structure = Structure(
        tools=() if choice == "none" else tools,
        required=choice if isinstance(choice, tuple) else names if choice == "required" else (),
        parallel_calls=parallel and not isinstance(choice, tuple),
        json_schema=_schema(given["json_schema"]) if "json_schema" in given else None,
        regex=_regex(given["regex"]) if "regex" in given else None,
        choices=_choices(given["choices"]) if "choices" in given else (),
    )
    if structure.is_constrained:
        for name in ("ignore_eos", "min_new_tokens", "continue_final_message"):
            if given.get(name):
                cause = forms[0] if forms else "tool_choice" if structure.required else "a strict tool"
                raise InputError(f"{name} could give a reply that breaks {cause}; pass only one of them")
    return structure


def _json_copy(name: str, value: Any) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        if len(text) <= MAX_JSON_CHARACTERS:
            return json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputTypeError(f"{name} cannot be written as JSON: {error!s:.200}") from None
    raise InputError(f"{name} has {len(text):,} characters as JSON, over the limit of {MAX_JSON_CHARACTERS:,}")


def _tools(tools: Any) -> tuple[Json, ...]:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise InputTypeError(f"tools must be a list of dicts in OpenAI's form, got {tools!r:.60}")
    if len(tools) > MAX_TOOLS:
        raise InputError(f"tools has {len(tools):,} entries, over the limit of {MAX_TOOLS}")
    by_name: dict[str, Json] = {}
    for place, tool in enumerate(_json_copy("tools", tools)):
        if (kind := tool.get("type", "function")) != "function":
            raise InputError(f"tools[{place}] has the type {kind!r:.60}, and only 'function' is supported")
        if "function" not in tool:
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        name = tool["function"].get("name") if isinstance(tool["function"], dict) else None
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            expected = "1 to 128 letters, digits, '_', '-' and '.'"
            raise InputError(f"tools[{place}] must have a function whose name is {expected}, got {name!r:.60}")
        if name in by_name:
            raise InputError(f"tools has two functions called {name!r}; rename one")
        parameters = tool["function"].get("parameters") or {}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f"the parameters in tools[{place}] must be the JSON schema of an object")
        if not parameters and (misplaced := _SCHEMA_KEYS & {*tool, *tool["function"].keys() - {"parameters"}}):
            raise InputError(f"tools[{place}] has {min(misplaced)!r}; put its schema in its function's 'parameters'")
        if "strict" in tool:
            tool["function"].setdefault("strict", tool["strict"])
        if not isinstance(strict := tool["function"].get("strict"), bool | None):
            raise InputTypeError(f"strict in tools[{place}] must be true or false, got {strict!r:.60}")
        by_name[name] = tool
    return tuple(by_name.values())


def _tool_choice(choice: Any, names: tuple[str, ...]) -> str | tuple[str]:
    """One of the three modes, or a function's name in a tuple."""
    if isinstance(choice, str) and choice in ("auto", "none", "required"):
        if choice == "required" and not names:
            raise InputError("tool_choice is 'required', but there are no tools")
        return choice
    name = choice
    if isinstance(choice, dict) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or name not in names:
        raise InputError(f"tool_choice must be 'auto', 'none', 'required' or a name from tools, got {choice!r:.80}")
    return (name,)


def _schema(schema: Any) -> Json:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, dict):
        raise InputTypeError(f"json_schema must be a dict, or a class with model_json_schema(), got {schema!r:.60}")
    copy: Json = _json_copy("json_schema", schema)
    return copy


def _regex(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise InputTypeError(f"regex must be a text, got {pattern!r:.60}")
    if len(pattern) > MAX_REGEX_CHARACTERS:
        raise InputError(f"regex has {len(pattern):,} characters, over the limit of {MAX_REGEX_CHARACTERS:,}")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InputError("regex ends in a backslash that escapes nothing")
    return str(_json_copy("regex", pattern))


def _choices(choices: Any) -> tuple[str, ...]:
    if not isinstance(choices, list | tuple) or not all(isinstance(choice, str) for choice in choices):
        raise InputTypeError(f"choices must be a list of texts, got {choices!r:.60}")
    if not choices:
        raise InputError("choices is empty; give at least one")
    return tuple(_json_copy("choices", choices))
