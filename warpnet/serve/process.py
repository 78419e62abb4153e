"""Takes the port, loads the models, and serves until a signal."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import uvicorn

from warpnet.errors import InputError, UnsupportedError, WarpNetWarning
from warpnet.serve.app import make_app
from warpnet.serve.dashboard.monitor import Monitor
from warpnet.serve.http.access import is_loopback
from warpnet.serve.http.timeouts import StallWatch
from warpnet.serve.metrics import Metrics
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.runtime.templates import TemplateFile
from warpnet.serve.settings import Settings
from warpnet.serve.state import AppState
from warpnet.tasks import Model, load

_SWITCH_SECONDS = 0.0005  # Python's 5 ms would let a busy event loop keep the GIL for several of a GPU's steps
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that it is they who close it
_STALL_SECONDS_WHEN_STOPPING = 5
_EXIT_SECONDS = 2
# One flag serves models of every kind. Each of these is left off, with what depends on it, where a model refuses it.
_WHERE_THEY_APPLY = {
    "quantize": ("quantize",),
    "speculate": ("speculate", "draft_tokens"),
    "cache_dtype": ("cache_dtype",),
}


class _Server(uvicorn.Server):
    """uvicorn's, with the background tasks, and a stop that no client or thread can hold up."""

    def __init__(self, config: uvicorn.Config, monitor: Monitor, stall_timeout: float) -> None:
        super().__init__(config)
        self._monitor = monitor
        self._stalls = StallWatch(self.server_state.connections, stall_timeout)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._background = [asyncio.ensure_future(self._monitor.run()), asyncio.ensure_future(self._stalls.run())]
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        _say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stalls.timeout = min(self._stalls.timeout, _STALL_SECONDS_WHEN_STOPPING)
        await super().shutdown(sockets)
        self._stalls.drop_unread()
        # Python waits for its threads as it exits, and one that is deep in a template or a batch cannot be interrupted.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again at the end: an orderly stop is a success."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(
    sources: Mapping[str, str],
    template_paths: Mapping[str | None, str],
    load_options: Mapping[str, Any],
    settings: Settings,
) -> None:
    """Serve each model in `sources` under its key. The chat template under None is for every other decoder."""
    templates = {name: TemplateFile.read(path) for name, path in template_paths.items()}
    with _bind(settings) as listener:
        if not settings.api_key and not is_loopback(listener.getsockname()[0]):
            message = f"anyone who can reach {settings.host} can use the models and the dashboard; add --api-key"
            warnings.warn(message, WarpNetWarning, stacklevel=2)
        gc.freeze()  # so that collections skip the libraries; the models load after it, since a move must free them
        models, used = {}, set[str]()
        for name, source in sources.items():
            model, applied = _load(name, source, load_options, list(_WHERE_THEY_APPLY))
            models[name] = _serve(name, model, templates, settings)
            used.update(flag for flag in _WHERE_THEY_APPLY if applied[flag])
            _announce(models[name], applied["speculate"])
            del model  # or a move could not free it
        for flag in "speculate", "cache_dtype":
            if load_options[flag] and flag not in used:
                raise InputError(f"--{flag.replace('_', '-')} applies to none of these models; leave it out")
        if templates and not any(served.instance.can("chat") for served in models.values()):
            raise InputError("--chat-template applies to models that generate, and none of these does")
        sys.setswitchinterval(_SWITCH_SECONDS)
        state = AppState(settings, models, Metrics(models, settings.log_text))
        monitor = Monitor(state)
        config = uvicorn.Config(
            make_app(state, monitor),
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.grace,
            ws_max_size=1024,
            ws_per_message_deflate=False,
        )
        _Server(config, monitor, settings.body_timeout).run([listener])


def _load(name: str, source: str, options: Mapping[str, Any], flags: Sequence[str]) -> tuple[Model, Mapping[str, Any]]:
    """The model and the options that it took. Those of `flags` that it refuses are left off, with a warning."""
    if not flags:
        return load(source, **options), options
    flag, *others = flags
    try:
        return _load(name, source, options, others)
    except UnsupportedError as error:
        if options[flag] is None:
            raise
        reason = str(error)
    loaded = _load(name, source, {**options, **dict.fromkeys(_WHERE_THEY_APPLY[flag])}, others)
    message = f"--{flag.replace('_', '-')} {options[flag]} does not apply to {name}: {reason}"
    warnings.warn(message, WarpNetWarning, stacklevel=2)
    return loaded


def _serve(name: str, model: Model, templates: Mapping[str | None, TemplateFile], settings: Settings) -> ServedModel:
    if name in templates and not model.can_generate:
        raise InputError(f"--chat-template applies to models that generate, and {name} does not")
    template = templates.get(name, templates.get(None)) if model.can_generate else None
    return ServedModel(name, Instance(model, settings, template), settings.max_queue)


def _announce(served: ServedModel, speculate: str | None) -> None:
    model = served.instance.model
    form = f", quantised to {model.quantize}" if model.quantize else ""
    form += f", speculating with {speculate}" if speculate else ""
    _say(f"{served.name} is on {model.device}{form}: {', '.join(served.instance.tasks)}")


def _bind(settings: Settings) -> socket.socket:
    """Before the models load, so that a taken port is found at once. Connections are refused until they have."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        where, why = f"{settings.host} port {settings.port}", getattr(error, "strerror", error)
        raise InputError(f"cannot listen on {where}: {why}; choose another --host or --port") from None
    return listener


def _say(message: str) -> None:
    print(f"warpnet: {message}", file=sys.stderr, flush=True)
