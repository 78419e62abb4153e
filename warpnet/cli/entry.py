"""Runs a command, and turns every way that it can end into an exit status and at most one message.

It imports nothing slow at the top, since Ctrl-C prints a traceback until `main` has begun.
"""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from warpnet.errors import WarpNetError

_SIGNALLED = 128  # a shell reports the end by a signal as this plus the signal's number
_INTERRUPTED = _SIGNALLED + signal.SIGINT
_CLOSED_PIPE = _SIGNALLED + 13  # SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `warpnet` with `arguments`, by default the process's own, and returns its exit status."""
    try:
        with _ctrl_c_exits_at_once():
            from warpnet.cli.console import collect_warnings
            from warpnet.cli.parser import parse
        options = parse(arguments)
        with _signals_unwind(), collect_warnings():
            options.run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _finish(_INTERRUPTED)
    except BrokenPipeError:
        return _finish(_CLOSED_PIPE)
    except WarpNetError as error:
        return _finish(1, str(error))
    except OSError as error:
        return _finish(1, f"{error.filename or 'input or output failed'}: {error.strerror or error}")
    except MemoryError:
        return _finish(1, "out of memory; close other programs or choose a smaller model")
    return 0


def _finish(status: int, message: str | None = None) -> int:
    if message:
        from warpnet.cli.console import say

        say("error", message)
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


@contextmanager
def _ctrl_c_exits_at_once() -> Iterator[None]:
    """For imports, which leave nothing to clean up, and which may swallow a KeyboardInterrupt or rename it."""
    if signal.getsignal(signal.SIGINT) != signal.default_int_handler:  # it is ignored, as in a background job
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def _signals_unwind() -> Iterator[None]:
    """Makes `kill` and a closed terminal run clean-up code as Ctrl-C does, unless they are ignored, as under nohup."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(_SIGNALLED + number)

    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    taken = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
