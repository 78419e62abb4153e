"""The routes that run a model: their request bodies, and their handlers."""
