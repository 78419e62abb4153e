"""A server on loopback, a client for it, and a mixed load of requests."""
