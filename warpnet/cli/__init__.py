"""The `warpnet` command."""

from warpnet.cli.entry import main

__all__ = ["main"]
