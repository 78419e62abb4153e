"""Memory, streams and graphs: what runs the launches."""
