"""Takes the port, loads the models, and serves until a signal."""

import asyncio
import gc
import signal
import socket
import sys
import warnings
from collections.abc import Mapping
from types import FrameType

import uvicorn

from warpnet.errors import InputError, WarpNetWarning
from warpnet.serve.app import make_app
from warpnet.serve.dashboard.monitor import Monitor
from warpnet.serve.http.access import is_loopback
from warpnet.serve.metrics import Metrics
from warpnet.serve.runtime.instance import Instance
from warpnet.serve.runtime.served import ServedModel
from warpnet.serve.settings import Settings
from warpnet.serve.state import AppState
from warpnet.tasks import load

_SWITCH_SECONDS = 0.0005  # Python's 5 ms would let a busy event loop keep the GIL for several of a GPU's steps
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that it is they who close it


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, monitor: Monitor) -> None:
        super().__init__(config)
        self._monitor = monitor

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sampling = asyncio.ensure_future(self._monitor.run())
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        _say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again at the end: an orderly stop is a success."""
        self.force_exit, self.should_exit = self.should_exit and sig == signal.SIGINT, True


def run(sources: Mapping[str, str], device: str, dtype: str | None, quantize: str | None, settings: Settings) -> None:
    """Serve each model in `sources` under its key."""
    with _bind(settings) as listener:
        if not settings.api_key and not is_loopback(listener.getsockname()[0]):
            message = f"anyone who can reach {settings.host} can use the models and the dashboard; add --api-key"
            warnings.warn(message, WarpNetWarning, stacklevel=2)
        gc.freeze()  # collections then skip the libraries; models come later, since a move must free them
        models = {}
        for name, source in sources.items():
            models[name] = served = ServedModel(
                name, Instance(load(source, device, dtype, quantize)), settings.max_queue
            )
            _say(f"{name} is on {served.instance.model.device}: {', '.join(served.instance.tasks)}")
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
        _Server(config, monitor).run([listener])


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
