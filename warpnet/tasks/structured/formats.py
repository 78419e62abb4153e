"""How each family of models writes its reasoning and its tool calls.

A format is read by a `response_template`, in the form that transformers defines, and written by a few literal texts.
Unlike a checkpoint's templates, these may have several fields of calls, as "tool_calls/...", and the content type
"json-values". Their calls need no particular shape: `values.tool_call` finds the name and the arguments.
"""

from typing import Any, NamedTuple


class Format(NamedTuple):
    """The texts are what a constrained reply must write. Special tokens are spelled out in them."""

    template: dict[str, Any]
    call: tuple[str, str]
    """What comes before and after a call's arguments, which are JSON. NAME stands for the tool's."""
    between_calls: str | None
    """None if a reply can make only one call."""
    call_openings: tuple[str, ...]
    """What tells a call from free text: the start of `call`, and then other ways to write that start."""
    text_before_calls: bool = True
    """False if a call is the whole of its message."""
    reasoning: tuple[str, str] | None = None
    """What opens and closes it."""
    after_reasoning: str = ""
    before_answer: str = ""


_NAME = r"(?P<name>[\w.-]+)"
_NAMED_CALL = {"name": "{name}", "arguments": "{content}"}
_THINK = {"open_pattern": r"^\s*<think>", "close": "</think>"}

# Hermes and Qwen put JSON in the tags, and Qwen3.5 more tags. It also serves models that know no tools.
TAGGED = Format(
    template={
        "start_anchor_pattern": r"<\|im_start\|>assistant\n|(?=<think>\s*\Z)",
        "fields": {
            "reasoning": _THINK,
            "tool_calls/json": {"open": "<tool_call>", "close": "</tool_call>", "content": "json-values"},
            "tool_calls/xml": {
                "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
                "close_pattern": r"</function>\s*</tool_call>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
                "transform": _NAMED_CALL,
            },
            "content": {},
        },
    },
    call=('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>"),
    between_calls="\n",
    call_openings=("<tool_call>",),
    reasoning=("<think>", "</think>"),
)

LLAMA_3 = Format(
    template={
        "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "fields": {
            "reasoning": _THINK,
            "tool_calls": {
                "open_pattern": r'(?:^\s*|<\|python_tag\|>\s*)(?=\{\s*"(?:name|type)")',
                "content": "json-values",
            },
            "content": {},
        },
    },
    call=('{"name": "NAME", "parameters": ', "}"),
    between_calls=None,
    call_openings=tuple(
        tag + key for tag in ("", "<|python_tag|>") for key in ('{"name"', '{"type": "function", "name"')
    ),
    text_before_calls=False,
)

MISTRAL = Format(
    template={
        "start_anchor": ["[/INST]", "[/TOOL_RESULTS]"],
        "fields": {
            "reasoning": {"open_pattern": r"^\s*\[THINK\]", "close": "[/THINK]"},
            "tool_calls/list": {
                "open": "[TOOL_CALLS]",
                "close_pattern": r"(?=\[TOOL_CALLS\])",
                "content": "json-values",
            },
            "tool_calls/named": {
                "open_pattern": rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
                "close_pattern": r"(?=\[TOOL_CALLS\])",
                "content": "json",
                "transform": _NAMED_CALL,
            },
            "content": {},
        },
    },
    call=("[TOOL_CALLS]NAME[ARGS]", ""),
    between_calls="",
    call_openings=("[TOOL_CALLS]",),
    reasoning=("[THINK]", "[/THINK]"),
)
MISTRAL_LIST = MISTRAL._replace(call=('[TOOL_CALLS][{"name": "NAME", "arguments": ', "}]"), between_calls=None)

# gpt-oss writes several messages, each with a header. The recipient may come before the channel or after it.
_SPEAKER = r"(?:<\|start\|>assistant)?"
_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_BODY = r" ?(?:<\|constrain\|>)?\w*<\|message\|>"
HARMONY = Format(
    template={
        "start_anchor": "<|start|>assistant",
        "fields": {
            "reasoning": {"open_pattern": rf"{_SPEAKER}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
            "tool_calls": {
                "open_pattern": rf"{_SPEAKER}(?:{_CHANNEL} to=functions\.{_NAME}| to=functions\.{_NAME}{_CHANNEL})"
                + _BODY,
                "close": ["<|call|>", "<|end|>"],
                "content": "json",
                "transform": _NAMED_CALL,
            },
            "content": {"close_pattern": rf"{_SPEAKER}<\|channel\|>(?:final|commentary){_BODY}", "join": "\n"},
        },
    },
    call=("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
    between_calls=None,
    call_openings=("<|channel|>commentary",),
    text_before_calls=False,
    reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
    after_reasoning="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
)

GEMMA_4 = Format(
    template={
        "start_anchor": ["<|turn>model\n", "<tool_response|>"],
        "fields": {
            "reasoning": {"open": "<|channel>thought", "close": "<channel|>"},
            "tool_calls": {
                "open_pattern": rf"<\|tool_call>call:{_NAME}",
                "close": "<tool_call|>",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
                "transform": _NAMED_CALL,
            },
            "content": {},
        },
    },
    call=("<|tool_call>call:NAME", "<tool_call|>"),
    between_calls="",
    call_openings=("<|tool_call>",),
    reasoning=("<|channel>thought", "<channel|>"),
)

# A chat template has the format of the first of these that it holds.
_SIGNS = {
    "<tool_call>": TAGGED,
    "<|channel|>": HARMONY,
    "<|tool_call>": GEMMA_4,
    "[ARGS]": MISTRAL,
    "[TOOL_CALLS]": MISTRAL_LIST,
    "[THINK]": MISTRAL,
    "ipython": LLAMA_3,
}


def detect_format(chat_template: str) -> Format | None:
    """The format in which a chat template writes the assistant's turns, if it is a known one."""
    return next((found for sign, found in _SIGNS.items() if sign in chat_template), None)
