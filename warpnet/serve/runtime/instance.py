"""One model on one device."""

import gc
from contextlib import suppress
from typing import Any

import numpy as np

from warpnet.engine import Counters
from warpnet.errors import InputError
from warpnet.serve.runtime.batcher import Batcher, Rows
from warpnet.tasks import Model
from warpnet.tasks.encode import scores
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.generate.generator import Generator
from warpnet.tasks.model import load_again, parts_of

_GPU_INPUTS, _CPU_INPUTS = 1024, 64  # in one run: enough to fill the device, and few enough to keep turns short


class Instance:
    """Making one runs the model once, so that no request pays for its start and a device that cannot run it says so."""

    def __init__(self, model: Model) -> None:
        self.model, self._parts = model, parts_of(model)
        self.users = 0
        """The requests that hold it."""
        self.width = self._parts.width
        texts = not model.takes_images
        abilities = {
            "chat": model.can_chat,
            "generate": model.can_generate,
            "rerank": texts and len(model.labels) == 1,
            "classify": bool(model.labels),
            "embed": "vectors" in self._parts.requests,
        }
        self.tasks = tuple(task for task, able in abilities.items() if able)
        """The most particular comes first."""
        self.batcher = Batcher(self._compute, _CPU_INPUTS if model.device == "cpu" else _GPU_INPUTS)
        self._warm_up()

    def generator(self) -> Generator:
        """The way in for replies. They go out as text, which would be empty without a tokenizer."""
        generator = self._parts.generator
        assert generator
        generator.require_tokenizer()
        return generator

    def counters(self) -> Counters:
        """Those of the generation engine, or zeros."""
        return self._parts.generator.counters() if self._parts.generator else Counters()

    def activation(self, task: str) -> scores.Activation:
        """What `rerank` or `classify` does to logits."""
        layout, labels = self._parts.layout, len(self.model.labels)
        if task == "rerank":
            return scores.rerank_activation(layout, labels)
        return scores.classify_activation(layout.transformer.config, labels)

    async def run(self, output: str, inputs: list[Any]) -> Rows:
        """The "vectors" or "logits" of inputs that are all token ids, or none."""
        return await self.batcher.run((output, isinstance(inputs[0], list)), inputs)

    def on(self, device: str) -> "Instance":
        """Another instance, from the folder that this one was read from."""
        return Instance(load_again(self.model, device))

    def close(self) -> None:
        """Give back the threads and the memory. It waits for them, and nothing works afterwards."""
        self.batcher.close()
        del self.model, self._parts
        gc.collect()

    def _compute(self, key: tuple[str, bool], inputs: list[Any]) -> Rows:
        (output, are_ids), model = key, self.model
        encoder, request = self._parts.encoder, self._parts.requests[output]
        result, cut = encoder.run(inputs, request), [False] * len(inputs)
        if are_ids or not isinstance(encoder, TextEncoder):
            return Rows(result.rows, [len(item) if are_ids else model.max_length for item in inputs], cut)
        full = [index for index, length in enumerate(result.lengths) if length == model.max_length]
        if len(full) > result.cut:  # some fit exactly
            full = [index for index in full if result.cut and _is_cut(encoder, request.prompt, inputs[index])]
        for index in full:
            cut[index] = True
        return Rows(result.rows, result.lengths, cut)

    def _warm_up(self) -> None:
        model = self.model
        if model.can_generate:
            model.generate([0], max_new_tokens=2, ignore_eos=True)
            return
        for output in self._parts.requests:
            with suppress(InputError):  # an image model may refuse to resize
                self._compute((output, True), [np.zeros((8, 8, 3), np.uint8) if model.takes_images else [0]])


def _is_cut(encoder: TextEncoder, prompt: str, text: str | tuple[str, str]) -> bool:
    assert encoder.tokenizer
    prompted = prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
    return bool(encoder.tokenizer.encode([prompted], encoder.max_length).cut)
