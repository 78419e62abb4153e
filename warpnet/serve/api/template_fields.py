"""The fields that say how a conversation becomes a prompt, which `/tokenize` shares with the routes that chat."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from warpnet.serve.http.schema import MustBe, Schema, Switch
from warpnet.serve.http.wire import to_json


def _variables_without_nulls(value: object) -> object:
    if not isinstance(value, dict):
        raise MustBe("an object")
    variables = {name: item for name, item in value.items() if item is not None}
    if not all(isinstance(item, bool | str) for item in variables.values()):
        raise ValueError("a wrong value")  # pydantic would build an error for each, and there may be a million
    return variables


def _check_effort(effort: str | None, info: ValidationInfo) -> str | None:
    assert info.context
    if effort != "none" and not info.context.served.instance.takes_reasoning_effort:
        raise MustBe('"none", since this model\'s chat template has no setting for it')
    return effort


def _check_depth(value: object) -> object:
    try:
        to_json({"response": {"tools": value}})  # as deep as /v1/responses repeats it
    except TypeError:
        raise MustBe("nested less deeply") from None
    return value


_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
ReasoningEffort = Annotated[
    _Effort | None, Field(description=f"one of {', '.join(get_args(_Effort))}"), AfterValidator(_check_effort)
]


class ChatTemplateFields(Schema):
    """How the chat template makes a prompt of a conversation."""

    chat_template_kwargs: Annotated[
        dict[str, bool | str],
        Field(default_factory=dict, description="an object of strings and booleans"),
        BeforeValidator(_variables_without_nulls),
    ]
    continue_final_message: Switch = None
    add_generation_prompt: Switch = None
    reasoning_effort: ReasoningEffort = None
    tools: Annotated[list[dict[str, Any]] | None, AfterValidator(_check_depth)] = Field(
        None, fail_fast=True, description="a list of objects that describe functions"
    )
    tool_choice: Annotated[str | dict[str, Any] | None, AfterValidator(_check_depth)] = Field(
        None, description='"auto", "none", "required" or an object that names a function'
    )

    @property
    def effort(self) -> str | None:
        """How much the model is to reason, if the request says."""
        return self.reasoning_effort

    def template_options(self) -> dict[str, Any]:
        """Those keyword arguments of `generate` that `chat_prompt` also reads."""
        variables = dict(self.chat_template_kwargs)
        if self.effort:
            variables.setdefault("enable_thinking", self.effort != "none")  # the switch of Qwen3's template and others
        if self.effort not in (None, "none"):
            variables.setdefault("reasoning_effort", self.effort)  # gpt-oss's
        if self.add_generation_prompt is not None:
            variables.setdefault("add_generation_prompt", self.add_generation_prompt)
        return {
            "template_variables": variables,
            "continue_final_message": self.continue_final_message or None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
        }
