"""The server behind `warpnet serve`. Only `command` and `settings` import without the `serve` extra."""
