"""Takes long texts through a network in overlapping windows, for the tasks that must see every token."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import WarpNetError
from warpnet.tasks.encode import batching
from warpnet.tasks.encode.pipeline import progress_bar
from warpnet.tasks.encode.request import Request, Result
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.faults import blame
from warpnet.tasks.text.tokenizer import Encoding, Text

_CHUNK_CHARACTERS = 200_000  # of the inputs whose tokens and logits are held at one time
_INPUT_CHARACTERS = 16  # what an input costs beyond its text


class Plan(NamedTuple):
    """What the network must read for one input, and how its outputs for those windows become the input's result."""

    windows: list[Encoding]
    finish: Callable[[Sequence[Array]], Any]


class Planner(Protocol):
    """One task, with its options."""

    def __call__(self, text: Any, index: int, /) -> Plan: ...


def window_starts(tokens: int, room: int, overlap: int) -> range:
    """The first token of each window. Neighbours share `overlap` tokens, and only the last may be short."""
    return range(0, max(tokens - overlap, min(tokens, 1)), room - overlap)


def run_plans(encoder: TextEncoder, texts: Sequence[Text], planner: Planner, request: Request) -> Result:
    """Each input's result. The windows of many inputs share batches."""
    results, lengths = np.empty(len(texts), object), []
    with progress_bar(len(texts), request.progress) as advance:
        for first, plans in _plans(texts, planner):
            owners = [index for index, plan in enumerate(plans, first) for _ in plan.windows]
            windows = [window for plan in plans for window in plan.windows]
            try:
                outputs = list(encoder.run_rows(windows, request._replace(progress=False)))
            except WarpNetError as error:
                facts = vars(error)
                if "index" not in facts:
                    raise
                raise blame(type(error), owners[facts["index"]], facts["reason"]) from None
            done = 0
            for index, plan in enumerate(plans, first):
                results[index] = plan.finish(outputs[done : done + len(plan.windows)])
                lengths.append(sum(map(len, plan.windows)))
                done += len(plan.windows)
            advance(len(plans))
    return Result(results, single=False, lengths=lengths)


def _plans(texts: Sequence[Text], planner: Planner) -> Iterator[tuple[int, list[Plan]]]:
    sizes = [len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts]
    for start, stop in batching.chunk_spans(np.array(sizes) + _INPUT_CHARACTERS, _CHUNK_CHARACTERS) if texts else ():
        yield start, [planner(texts[index], index) for index in range(start, stop)]
