"""`warpnet generate` and `warpnet chat`."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import warpnet as wn
from warpnet.cli.console import printable, say
from warpnet.cli.decoding import read_text, split_lines
from warpnet.cli.formats import unpacked
from warpnet.cli.inputs import warn_of_file_names

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "seed")


def generate(options: argparse.Namespace) -> None:
    """Writes the continuation of one prompt as it comes."""
    prompt = "".join(_lines(options)) if options.prompt == "-" else options.prompt
    if options.prompt != "-":
        warn_of_file_names([prompt], "to read the file, use: warpnet generate - < FILE")
    is_chat = options.chat or options.system is not None
    model = _load(options)
    _answer(model, [*_opening(options), {"role": "user", "content": prompt}] if is_chat else prompt, options, [])


def chat(options: argparse.Namespace) -> None:
    """Answers each line of standard input. On a terminal, Ctrl-C or a refusal ends only the turn."""
    lines = _lines(options)
    model, on_terminal = _load(options), sys.stdin.isatty()
    if not model.can_chat:
        raise wn.UnsupportedError(
            f"{model.name} is not a decoder with a chat template, so it cannot chat; "
            f"choose a model such as {MODEL}, or use 'warpnet generate'"
        )
    if on_terminal:
        loaded = f"{printable(model.name)} on {model.device}"
        print(f"{loaded}. /clear starts afresh; /exit or Ctrl-D leaves.", file=sys.stderr)
    messages = _opening(options)
    for line in filter(None, map(str.strip, _typed_lines() if on_terminal else lines)):
        if line == "/exit":
            return
        if line == "/clear":
            messages = _opening(options)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        pieces: list[str] = []
        try:
            _answer(model, asked, options, pieces)
        except (KeyboardInterrupt, wn.InputError) as error:
            if not on_terminal:
                raise
            if isinstance(error, wn.InputError):
                say("error", str(error))
                continue
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _load(options: argparse.Namespace) -> wn.Model:
    return wn.load(
        options.model, device=options.device, dtype=options.dtype, quantize=options.quantize, revision=options.revision
    )


def _lines(options: argparse.Namespace) -> Iterator[str]:
    """Standard input. A pipe is decoded as a file is; on a terminal, bad bytes fail only their own prompt."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise wn.InputError("there is no standard input to read; pipe a text in, or run the command on a terminal")
    if not sys.stdin.isatty():
        return _piped_lines(cast(io.BufferedReader, sys.stdin.buffer), options.encoding)
    sys.stdin.reconfigure(errors="surrogateescape")
    return sys.stdin


def _piped_lines(stream: io.BufferedReader, encoding: str | None) -> Iterator[str]:
    name = "standard input"
    with unpacked(stream, name) as source:
        yield from split_lines(read_text(source, name, encoding), name)


def _opening(options: argparse.Namespace) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _typed_lines() -> Iterator[str]:
    """Lines typed at a "> " prompt. If standard output is redirected, that prompt goes to standard error."""
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _answer(model: wn.Model, prompt: Any, options: argparse.Namespace, pieces: list[str]) -> None:
    """Shows a reply and then its speed. `pieces` gains what was shown, even if the reply is interrupted."""
    try:
        stream = model.stream(prompt, **{name: getattr(options, name) for name in _OPTIONS})
    except wn.InputError as error:
        if not hasattr(error, "reason"):
            raise
        raise wn.InputError(f"the {'prompt' if isinstance(prompt, str) else 'conversation'} {error.reason}") from None
    with stream:
        try:
            for piece in stream:
                pieces.append(piece)
                _show(piece)
        finally:
            if pieces or stream.generation:
                _show("\n")
    if stream.generation and not options.quiet:
        print(_speed(stream.generation), file=sys.stderr)


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _speed(reply: "wn.Generation") -> str:
    count = len(reply.token_ids)
    parts = ["1 token" if count == 1 else f"{count:,} tokens"]
    if count > 1:
        parts.append(f"{(count - 1) / (reply.seconds - reply.first_token_seconds):,.1f} tokens/s")
    parts.append(f"first after {reply.first_token_seconds * 1000:,.0f} ms")
    parts.append(f"prompt of {len(reply.prompt_ids):,}, {reply.reused_tokens:,} from the cache")
    if reply.finish_reason == "length":
        parts.append("cut at the length limit")
    return f"[{'; '.join(parts)}]"
