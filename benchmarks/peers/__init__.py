"""The libraries that WarpNet is timed against, and the checkpoints that both sides load."""
