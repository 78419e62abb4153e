"""Replies with a structure: reasoning, tool calls, and text that is held to a schema."""
