"""The loaded models: their queues, batches and threads."""
