"""What the operator chooses."""

from typing import NamedTuple


class Settings(NamedTuple):
    """The options of `warpnet serve` other than those that load a model, with their defaults."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    max_body: int = 8 << 20
    max_upload: int = 100 << 20
    max_inputs: int = 2048
    max_queue: int = 512
    body_timeout: int = 30
    grace: int = 300
    log_text: bool = False
    access_log: bool = False
    default_max_tokens: int | None = None
    separate_reasoning: bool = False
    warm_up: bool = True
    release_after: int = 60
