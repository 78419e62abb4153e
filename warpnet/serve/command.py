"""`warpnet serve`: its options, and the models that they name."""

import argparse
import os
import re
from collections.abc import Callable, Collection

from warpnet.errors import InputError, UnsupportedError
from warpnet.serve.settings import Settings

_KEY_VARIABLE = "WARPNET_API_KEY"
_LOAD_OPTIONS = ("device", "dtype", "quantize", "adapter", "speculate", "draft_tokens", "max_memory", "cache_dtype")
_LIMITS = {
    "max_body": ("BYTES", "the largest request body"),
    "max_upload": ("BYTES", "the largest form with an audio file"),
    "max_inputs": ("N", "the most texts, documents, prompts or messages in a request"),
    "max_queue": ("N", "the most requests that one model holds, running or waiting"),
    "body_timeout": ("SECONDS", "the time that a client has to send headers or a body, and may go without reading"),
    "grace": ("SECONDS", "the time that requests have to finish after SIGTERM"),
}


def add_options(sub: argparse.ArgumentParser, at_least: Callable[[int], Callable[[str], int]]) -> None:
    """Declares the command's options."""
    usual = Settings()
    add = sub.add_argument
    add("-m", "--model", action="append", required=True, metavar="[NAME=]MODEL", help="a hub name or a folder; repeat")
    add("--host", default=usual.host, help=f"the address to listen on (default: {usual.host})")
    add("--port", type=at_least(0), default=usual.port, help=f"0 takes any free port (default: {usual.port})")
    add("--api-key", metavar="KEY", help=f"require this bearer token (default: ${_KEY_VARIABLE})")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a DNS name that clients use; repeat")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call (CORS); repeat")
    add("--access-log", action="store_true", help="write a line to standard error for each request")
    add("--default-max-tokens", type=at_least(1), metavar="N", help="the length of a reply whose request gives none")
    add("--chat-template", action="append", default=[], metavar="[NAME=]FILE", help="a Jinja file for chats; repeat")
    add("--separate-reasoning", action="store_true", help="give reasoning its own field unless a request says not to")
    add("--log-text", action="store_true", help="show users' text in the dashboard's request log")
    add("--no-warm-up", dest="warm_up", action="store_false", help="start sooner, and compile steps as they are needed")
    idle = f"the idle time after which a decoder frees its cache; 0 is never (default: {usual.release_after})"
    add("--release-after", type=at_least(0), default=usual.release_after, metavar="SECONDS", help=idle)
    limits = sub.add_argument_group("limits")
    for name, (unit, words) in _LIMITS.items():
        flag, value = f"--{name.replace('_', '-')}", getattr(usual, name)
        limits.add_argument(flag, type=at_least(1), default=value, metavar=unit, help=f"{words} (default: {value})")


def serve(options: argparse.Namespace) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    sources = _sources(options.model)
    if options.adapter is not None and len(sources) > 1:
        raise InputError("--adapter is for one model; among several, serve the adapter itself with -m NAME=ADAPTER")
    templates = _template_paths(options.chat_template, sources)
    key = os.environ.get(_KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise InputError(f"--api-key or {_KEY_VARIABLE} must be printable ASCII without spaces, and not empty")
    if options.port > 65535:
        raise InputError(f"--port must be from 0 to 65535, got {options.port}")
    settings = Settings._make(getattr(options, name) for name in Settings._fields)
    hosts = tuple(map(str.lower, options.allow_host))
    settings = settings._replace(api_key=key, allow_host=hosts, allow_origin=tuple(map(_origin, options.allow_origin)))
    try:
        from warpnet.serve.process import run
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"serving needs {error.name}; in WarpNet's folder, run: pip install '.[serve]'"
        ) from None
    run(sources, templates, {name: getattr(options, name) for name in _LOAD_OPTIONS}, settings)


def _template_paths(arguments: list[str], names: Collection[str]) -> dict[str | None, str]:
    """Each --chat-template file by its model's name, or under None if it is for every decoder."""
    paths: dict[str | None, str] = {}
    for argument in arguments:
        name = next((name for name in names if argument.startswith(f"{name}=")), None)
        if name is None and "=" in argument and not os.path.exists(argument):
            raise InputError(f"--chat-template takes FILE or NAME=FILE, with a NAME among {', '.join(names)}")
        if name in paths:
            raise InputError(f"--chat-template is given twice for {name or 'every model'}; use NAME=FILE once for each")
        paths[name] = argument if name is None else argument.removeprefix(f"{name}=")
    return paths


def _origin(argument: str) -> str:
    """An origin as a browser writes it."""
    origin = argument.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise InputError(f"--allow-origin takes * or an origin such as http://localhost:3000, got {argument!r}")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


def _sources(arguments: list[str]) -> dict[str, str]:
    """What to load, by the name that clients use."""
    sources: dict[str, str] = {}
    for argument in arguments:
        name, named, source = argument.partition("=")
        if not named or os.path.exists(argument):
            name = source = argument
        if not (name.isprintable() and name and source):
            raise InputError(f"-m takes MODEL or NAME=MODEL, got {argument!r}")
        if name in sources:
            raise InputError(f"two models are called {name!r}; give one another name with -m NAME=MODEL")
        sources[name] = source
    return sources
