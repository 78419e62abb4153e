"""What goes to standard error: messages, warnings and the progress bar."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warpnet.errors import WarpNetWarning
from warpnet.tasks.faults import TruncationWarning

# Characters that a terminal obeys instead of showing: controls, line breaks, and those that reorder text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with control characters written as escapes. A message may quote any file, or a file's name."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(kind: str, message: str) -> None:
    """Prints one error or warning on one line, over the progress bar if there is one."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}warpnet: {kind}: {printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    """Issues a warning, which `collect_warnings` prints once however often a file is read."""
    warnings.warn(message, WarpNetWarning, stacklevel=2)


@contextmanager
def collect_warnings() -> Iterator[None]:
    """Prints each distinct warning once, and those about cut inputs, one for each chunk, as one total at the end."""
    said: set[str] = set()
    cut = TruncationWarning(0, 0)

    def show(message: Warning | str, *_: object, **__: object) -> None:
        nonlocal cut
        if isinstance(message, TruncationWarning):
            cut = TruncationWarning(cut.count + message.count, message.max_length)
        elif str(message) not in said:
            said.add(str(message))
            say("warning", str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", WarpNetWarning)
        warnings.showwarning = show
        yield
    if cut.count:
        say("warning", str(cut))


@contextmanager
def progress_bar(total: int | None, wanted: bool | None) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of inputs done. None wants a bar for long jobs on a terminal."""
    if not (sys.stderr.isatty() if wanted is None else wanted):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=" inputs", delay=0 if wanted else 1, leave=bool(wanted)) as bar:
        yield bar.update
