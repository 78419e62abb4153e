"""A `warpnet serve` process, and a client for it that costs little and can reach nothing but loopback."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from benchmarks.harness.processes import ROOT

_HOST = "127.0.0.1"


@contextmanager
def serving(models: Mapping[str, Path], device: str, limit_s: float, *options: str) -> Iterator[int]:
    """Gives the server's port. It ends after `limit_s` seconds even if this process is killed."""
    named = [f"-m{name}={folder}" for name, folder in models.items()]
    command = [sys.executable, "-m", "warpnet", "serve", *named, "--port=0", f"--device={device}", *options]
    bounded = ["env", "-u", "WARPNET_API_KEY", "timeout", "--kill-after=10", str(limit_s), *command]
    process = subprocess.Popen(bounded, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    try:
        line = ""
        for line in process.stderr:
            if found := re.search(r"serving on .*:(\d+)", line):
                Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                yield int(found[1])
                return
        raise RuntimeError(f"the server did not start: {line}")
    finally:
        process.terminate()
        process.wait()


def request(path: str, body: object = None) -> bytes:
    """A POST of `body` or of its JSON, or else a GET, as it goes on the wire."""
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {_HOST}\r\nContent-Length: {len(data)}\r\n"
    return f"{head}Content-Type: application/json\r\n\r\n".encode() + data


def events(stream: bytes) -> list[dict]:
    """The events of a stream that has ended properly."""
    *parts, done, _ = stream.split(b"\n\n")
    if done != b"data: [DONE]":
        raise RuntimeError(f"a stream ended in {done!r:.200}")
    return [json.loads(part.removeprefix(b"data: ")) for part in parts]


class Connection:
    """One connection, which is kept alive, and opened again after `close`."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, data: bytes) -> asyncio.StreamReader:
        """Start a request."""
        self._streams = self._streams or await asyncio.open_connection(_HOST, self._port)
        self._streams[1].write(data)
        return self._streams[0]

    async def ask(self, data: bytes) -> tuple[int, bytes]:
        """The status and the whole body."""
        status, pieces = await self.ask_timed(data)
        return status, b"".join(piece for _, piece in pieces)

    async def ask_timed(self, data: bytes) -> tuple[int, list[tuple[float, bytes]]]:
        """The status, and each piece of the body after the `time.monotonic()` at which it was read."""
        reader = await self.send(data)
        head = await reader.readuntil(b"\r\n\r\n")
        status = int(head[9:12])
        if length := re.search(rb"content-length: (\d+)", head):
            body = await reader.readexactly(int(length[1]))
            return status, [(time.monotonic(), body)]
        pieces = []
        while size := int(await reader.readline(), 16):
            chunk = await reader.readexactly(size + 2)
            pieces.append((time.monotonic(), chunk[:-2]))
        await reader.readline()
        return status, pieces

    async def metric(self, pattern: str) -> float:
        """The sum of the samples whose name and labels start with `pattern`."""
        text = (await self.ask(request("/metrics")))[1].decode()
        return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", text, re.MULTILINE)))

    def close(self) -> None:
        """Hang up."""
        if self._streams:
            self._streams[1].close()
        self._streams = None
