"""The fields of OpenAI's two completion requests, as the library's prompts and options."""

from typing import Any

from warpnet.serve.api.body import Body, shown
from warpnet.serve.errors import invalid

_MOST_STOPS, _STOP_CHARACTERS = 16, 256  # they are searched for in the engine's thread, which every reply shares
_PASSED_ON = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop", "ignore_eos")
_FIELDS = ("model", "stream", "stream_options", "max_tokens", "max_completion_tokens", *_PASSED_ON)
_TAGS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # these never change a reply
# What is not implemented, with the values at which a client asks for none of it.
_NEUTRAL: dict[str, list[object]] = {
    **{name: [1] for name in ("n", "best_of")},
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
    **{name: [False] for name in ("echo", "logprobs", "store")},
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "parallel_tool_calls": [False, True],
    "logit_bias": [{}],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}


def options(body: Body, *, chat: bool) -> dict[str, Any]:
    """The options of `generate`, which checks those that it gets unchanged."""
    own = ("messages", "chat_template_kwargs") if chat else ("prompt",)
    body.allow((*own, *_FIELDS, *_TAGS), _NEUTRAL if chat else _NEUTRAL | {"logprobs": []})  # here 0 asks for some
    found = {name: body.values.get(name) for name in _PASSED_ON}
    old, new = body.count("max_tokens"), body.count("max_completion_tokens")
    if old and new and old != new:
        raise invalid("max_tokens", "max_tokens and max_completion_tokens disagree; send one")
    if type(found["seed"]) is int:
        found["seed"] %= 2**64
    if type(found["top_p"]) in (int, float) and found["top_p"] == 0:
        found |= {"top_p": None, "top_k": 1}
    stops = found["stop"] if isinstance(found["stop"], list) else [found["stop"] or ""]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and len(stop) <= _STOP_CHARACTERS for stop in stops):
        raise body.wrong("stop", f"a string or up to {_MOST_STOPS} of them, each within {_STOP_CHARACTERS} characters")
    variables = body.section("chat_template_kwargs").values
    if not all(isinstance(value, bool | str) for value in variables.values()):
        raise body.wrong("chat_template_kwargs", "an object of strings and booleans")
    return found | {"max_new_tokens": old or new, "template_variables": variables}


def messages(body: Body, most: int) -> list[dict[str, str]]:
    """A conversation, with each content as one text."""
    found = []
    for index, item in enumerate(body.items("messages", most, "a list of messages")):
        if not isinstance(item, dict):
            raise invalid("messages", f"message {index} is {shown(item)}, not an object with a role and a content")
        message = Body(item, f"messages[{index}].")
        role = message.choice("role", ("system", "developer", "user", "assistant"))
        message.allow(("role", "content", "name"), {"tool_calls": [[]], "annotations": [[]]})
        content = message.values.get("content")
        if isinstance(content, list) and all(map(_is_text, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise message.wrong("content", "a string or a list of text parts")
        name = {"name": message.text("name")} if "name" in message.values else {}
        found.append({"role": "system" if role == "developer" else role, "content": content, **name})
    return found


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
