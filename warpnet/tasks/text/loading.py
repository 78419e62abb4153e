"""Builds a checkpoint's tokenizer while its weights load. The tokenizers library releases the GIL for most of that."""

import threading

from warpnet.checkpoint import Config
from warpnet.tasks.layout import Layout, optional_config
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.text.vocabulary import load_tokenizer


class PendingTokenizer:
    """Its thread runs during a `with` block. An error waits for `result`, so that one in the weights comes first.

    It is no executor's job, since an executor refuses work once the main thread has returned.
    """

    settings: Config
    """tokenizer_config.json, once `result` has returned."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._thread = layout, threading.Thread(target=self._build, name="warpnet-tokenizer")
        self._outcome: Tokenizer | BaseException | None = None

    def __enter__(self) -> "PendingTokenizer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.join()

    def result(self) -> Tokenizer | None:
        """The tokenizer, if the files describe one."""
        self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _build(self) -> None:
        checkpoint, layout = self._layout.transformer, self._layout
        try:
            self.settings = settings = optional_config(checkpoint, "tokenizer_config.json")
            self._outcome = load_tokenizer(checkpoint, settings, lowercase=layout.settings.flag("do_lower_case", False))
        except BaseException as error:
            self._outcome = error
