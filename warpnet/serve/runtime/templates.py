"""--chat-template: an operator's file, in place of a checkpoint's own chat templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warpnet.errors import InputError
from warpnet.tasks.text.chat import ChatTemplate


class TemplateFile(NamedTuple):
    """It is read once, so a model that moves to another device keeps the same template."""

    text: str
    path: str

    @classmethod
    def read(cls, path: str) -> "TemplateFile":
        """The file at `path`, or an error that names it."""
        try:
            data = Path(path).expanduser().read_bytes()
            text = data.decode(json.detect_encoding(data))
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise InputError(
                f"--chat-template takes Jinja in UTF-8 or UTF-16, and cannot read {path!r}: {why}"
            ) from None
        if "messages" not in text:
            raise InputError(f"{path} is not a chat template, since it never uses `messages`")
        return cls(text, path)


class GivenTemplate(ChatTemplate):
    """Making one renders a message, so that a template that cannot run stops the server at its start."""

    def __init__(self, file: TemplateFile, special_tokens: Mapping[str, str]) -> None:
        self._special_tokens = special_tokens
        self._templates = {"default": (file.text, file.path)}
        self.exists = True
        with suppress(InputError):  # it may insist on other roles or on variables
            self.render([{"role": "user", "content": "Hello"}], {}, 0)
