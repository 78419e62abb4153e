"""A server on loopback, its models and its load."""
