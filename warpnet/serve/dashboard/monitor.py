"""Takes a sample every second, and keeps five minutes of them for the dashboard."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from warpnet.serve.dashboard.hardware import Hardware
from warpnet.serve.metrics import CLIENT_CLOSED, LogEntry
from warpnet.serve.state import AppState

_PERIOD, _KEPT = 1.0, 300


class Monitor:
    """It belongs to the event loop."""

    def __init__(self, state: AppState) -> None:
        self._state, self._hardware = state, Hardware()
        self.samples: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self.changed = asyncio.Event()
        """Set at the next change, and then replaced."""
        self._generated = dict.fromkeys(state.models, 0)
        self._last, self._count = time.monotonic(), 0

    def announce(self) -> None:
        """Wake those who wait for a change."""
        self.changed.set()
        self.changed = asyncio.Event()

    async def run(self) -> None:
        """Sample until cancelled."""
        while True:
            await asyncio.sleep(_PERIOD)
            self.samples.append(self._sample(await asyncio.to_thread(self._hardware.read)))
            self.announce()

    def _sample(self, hardware: dict[str, Any]) -> dict[str, Any]:
        now, entries = time.monotonic(), self._state.metrics.take_fresh()
        seconds, self._last, self._count = now - self._last, now, self._count + 1
        models = {}
        for name, served in self._state.models.items():
            gauges, generated = served.gauges(), served.totals()["generated_tokens"]
            models[name] = _rates([entry for entry in entries if entry.model == name], seconds) | {
                "generated": (generated - self._generated[name]) / seconds,
                "running": gauges["running"],
                "waiting": gauges["waiting"],
            }
            self._generated[name] = generated
        sums = {key: sum(model[key] for model in models.values()) for key in ("generated", "running", "waiting")}
        overall = _rates(entries, seconds) | sums
        return {"number": self._count, "at": time.time(), "all": overall, "models": list(models.values()), **hardware}


def _rates(entries: Sequence[LogEntry], seconds: float) -> dict[str, Any]:
    times = sorted(entry.seconds for entry in entries if entry.status == 200)
    return {
        "requests": len(times) / seconds,
        "errors": sum(entry.status not in (200, CLIENT_CLOSED) for entry in entries) / seconds,
        "read": sum(entry.input_tokens for entry in entries) / seconds,
        "p50": times[len(times) // 2] if times else None,
        "p95": times[len(times) * 95 // 100] if times else None,
    }
