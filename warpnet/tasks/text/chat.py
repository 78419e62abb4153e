"""Chat messages to a prompt, by the checkpoint's Jinja template. The template is untrusted, and runs in a sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NoReturn

from warpnet.checkpoint import Checkpoint, Config
from warpnet.errors import CheckpointError, InputError, InputTypeError, UnsupportedError
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import optional_config

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class ChatTemplate:
    """A folder's templates, which may be none. One is compiled when it is first used."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = optional_config(checkpoint, "tokenizer_config.json")
        self.special_tokens = _special_tokens(optional_config(checkpoint, "special_tokens_map.json"))
        self.special_tokens |= _special_tokens(settings)
        if (text := checkpoint.read_text("chat_template.jinja")) is not None:
            self._source, self._texts = str(checkpoint.path("chat_template.jinja")), {"default": text}
            if not text.strip():
                raise CheckpointError(f"{self._source} is empty; download or save it again")
        else:
            self._source, self._texts = settings.source, _inline_templates(settings)
        self.exists = "default" in self._texts
        self._folder = checkpoint.folder

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any], index: int) -> str:
        """The prompt that asks for the assistant's next message. Errors are about input `index`."""
        if not self.exists:
            raise UnsupportedError(
                f"{self._folder} has no chat template, in chat_template.jinja or tokenizer_config.json, so it cannot "
                "take messages; pass the prompt as a text, or load an instruction-tuned model"
            )
        from jinja2.exceptions import SecurityError, TemplateSyntaxError

        name = "tool_use" if variables.get("tools") and "tool_use" in self._texts else "default"
        usual = {**self.special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        plain = [_plain(message, place, index) for place, message in enumerate(messages)]
        try:
            prompt: str = _compile(self._texts[name]).render({**usual, **variables, "messages": plain})
        except (TemplateSyntaxError, SecurityError, RecursionError) as error:
            message = f"the chat template in {self._source} cannot be run ({error}); repair it or download it again"
            raise CheckpointError(message) from error
        except Exception as error:
            raise blame(InputError, index, f"is refused by the chat template in {self._source}: {error}") from error
        return prompt


def _special_tokens(settings: Config) -> dict[str, str]:
    keys = [key for role in _ROLES if (key := f"{role}_token") in settings]
    return {
        key: settings.section(key).text("content") if isinstance(settings.values[key], dict) else settings.text(key)
        for key in keys
    }


def _inline_templates(settings: Config) -> dict[str, str]:
    listed = settings.values.get("chat_template")
    if isinstance(listed, list):
        entries = [Config(entry, f"a chat template in {settings.source}") for entry in listed]
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {} if listed is None else {"default": settings.text("chat_template")}


def _plain(message: Any, place: int, index: int) -> dict[str, Any]:
    """A copy of the message whose content is one text, since a template would print anything else as Python does."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        reason = f"has {message!r:.60} as message {place}, which must be a dict with a 'role' and a 'content'"
        raise blame(InputTypeError, index, reason)
    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        reason = f"has {content!r:.60} as the content of message {place}, which must be a text or a list of text parts"
        raise blame(InputTypeError, index, reason)
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


@lru_cache(maxsize=16)
def _compile(text: str) -> Any:
    return _environment().from_string(text)


@cache
def _environment() -> Any:
    """Jinja as transformers sets it up, since templates are written against that."""
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """Marks an assistant's words for training. Here it only shows its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.LoopControlExtension]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda pattern: time.strftime(pattern)}
    return environment
