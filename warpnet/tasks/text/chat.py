"""Chat messages to a prompt, by the checkpoint's Jinja template, as transformers' `apply_chat_template` does it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from warpnet.checkpoint import Checkpoint, Config
from warpnet.checkpoint.keys import warn
from warpnet.checkpoint.manifest import TEMPLATE_FILES
from warpnet.errors import CheckpointError, InputError, InputTypeError, UnsupportedError
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import optional_config

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ on the name
_END_MARK = "WarpNetEndOfMessage "  # ends in a space, which shows whether the template trims a message


class ChatTemplate:
    """A folder's templates, which may be none. One is compiled when it is first used."""

    def __init__(self, checkpoint: Checkpoint, special_tokens: Mapping[str, str]) -> None:
        self._folder = checkpoint.folder
        self._special_tokens = special_tokens
        self._templates = _template_files(checkpoint) or _inline_templates(checkpoint)
        """Each one's text and file, by name."""
        self.exists = bool(self._templates.keys() & TEMPLATE_FILES.values())

    @cached_property
    def all_text(self) -> str:
        """The sources of all the templates."""
        return "\n".join(text for text, _ in self._templates.values())

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template has a place for the variable `tools`."""
        return _uses("tools", self.text(self.name_for({"tools": []})))

    def name_for(self, variables: Mapping[str, Any]) -> str:
        """Which template these variables call for."""
        return "tool_use" if variables.get("tools") is not None and "tool_use" in self._templates else "default"

    def text(self, name: str = "default") -> str:
        """The source of a template."""
        if name not in self._templates:
            kind = "default chat template" if self._templates else "chat template"
            raise UnsupportedError(
                f"{self._folder} has no {kind}, in chat_template.jinja or tokenizer_config.json, so it cannot "
                "take messages; pass the prompt as a text, or load an instruction-tuned model"
            )
        return self._templates[name][0]

    def render(
        self, messages: Sequence[Any], variables: Mapping[str, Any], index: int, *, continue_final_message: bool = False
    ) -> str:
        """The prompt that asks for the assistant's next message, or that ends within the last one.

        Errors are about input `index`.
        """
        name = self.name_for(variables)
        source = self.text(name)
        chat = [normalized(message, place, index) for place, message in enumerate(messages)]
        given = {key for key in ("tools", "documents") if variables.get(key)}
        given |= {"tool_calls" for message in chat if message.get("tool_calls")}
        for key in sorted(given):
            if not (key in source if key == "tool_calls" else _uses(key, source)):
                warn(
                    f"the chat template in {self._templates[name][1]} never uses {key}, so the model does not see them"
                )
        variables = {"add_generation_prompt": not continue_final_message, **variables}
        if not continue_final_message:
            return self._render_calls(name, chat, variables, index)

        if "content" not in chat[-1]:
            raise blame(InputError, index, "ends in a message without content, so continue_final_message cannot apply")
        content = chat[-1]["content"]
        chat[-1]["content"] += _END_MARK
        prompt, mark, rest = self._render_calls(name, chat, variables, index).rpartition(_END_MARK.rstrip())
        if not mark or content.strip() not in prompt:
            reason = "ends in a message that the chat template changes or drops, so continue_final_message cannot apply"
            raise blame(InputError, index, reason)
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def run(self, messages: list[Message], variables: Mapping[str, Any], index: int, name: str = "default") -> str:
        """A template's text for messages that need no checking."""
        from jinja2.exceptions import SecurityError, TemplateSyntaxError

        from warpnet.tasks.text import sandbox

        source, file = self.text(name), self._templates[name][1]
        usual = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return sandbox.render(source, {**usual, **variables, "messages": messages})
        except (TemplateSyntaxError, SecurityError, RecursionError) as error:
            message = f"the chat template in {file} cannot be run ({error}); repair it or download it again"
            raise CheckpointError(message) from error
        except Exception as error:
            raise blame(InputError, index, f"is refused by the chat template in {file}: {error}") from error

    def _render_calls(self, name: str, chat: list[Message], variables: Mapping[str, Any], index: int) -> str:
        """Templates disagree on a tool call's missing content: some test for no key, some for null, some need a text.

        Each form is tried, transformers' first. Of those that render, the first that names the calls most often wins.
        """
        if all("content" in message for message in chat):
            return self.run(chat, variables, index, name)
        prompts, refusals = [], []
        forms: list[Message] = [{}, {"content": ""}, {"content": None}]
        for form in forms:
            try:
                filled = [message if "content" in message else message | form for message in chat]
                prompts.append(self.run(filled, variables, index, name))
            except InputError as error:
                refusals.append(error)
        if not prompts:
            raise refusals[0]
        called = {tool for message in chat for tool in _called_tools(message)}
        return max(prompts, key=lambda prompt: sum(map(prompt.count, called)))


def _uses(variable: str, source: str) -> bool:
    from warpnet.tasks.text import sandbox

    return variable in sandbox.variable_names(source)


def _template_files(checkpoint: Checkpoint) -> dict[str, tuple[str, str]]:
    templates = {}
    for file, name in TEMPLATE_FILES.items():
        if (text := checkpoint.read_text(file)) is not None:
            if not text.strip():
                raise CheckpointError(f"{checkpoint.path(file)} is empty; download or save it again")
            templates[name] = text, str(checkpoint.path(file))
    return templates


def _inline_templates(checkpoint: Checkpoint) -> dict[str, tuple[str, str]]:
    settings = optional_config(checkpoint, "tokenizer_config.json")
    stored = settings.values.get("chat_template")
    if isinstance(stored, list):
        entries = [Config(entry, f"a chat template in {settings.source}") for entry in stored]
        texts = {entry.text("name"): entry.text("template") for entry in entries}
    elif isinstance(stored, dict):
        texts = {name: settings.section("chat_template").text(name) for name in stored}
    else:
        texts = {} if stored is None else {"default": settings.text("chat_template")}
    return {name: (text, settings.source) for name, text in texts.items()}


def normalized(message: Any, place: int, index: int) -> Message:
    """A copy without null fields. Its content is one text, since a template would print a list as Python does."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        reason = f"has {message!r:.60} as message {place}, which must be a dict with a 'role' and a 'content'"
        raise blame(InputTypeError, index, reason)
    fields = {key: value for key, value in message.items() if value is not None}
    if reasoning := [fields[key] for key in _REASONING_FIELDS if key in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    content = fields.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        fields["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and (reasoning or fields.get("tool_calls"))):
        reason = f"has {content!r:.60} as the content of message {place}, which must be a text or a list of text parts"
        if isinstance(content, list | tuple):
            reason += "; images and other media are not supported, even by a multimodal checkpoint"
        raise blame(InputTypeError, index, reason)
    return fields


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _called_tools(message: Message) -> list[str]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return []
    functions = [call.get("function", call) for call in calls if isinstance(call, Mapping)]
    return [str(function["name"]) for function in functions if isinstance(function, Mapping) and "name" in function]
