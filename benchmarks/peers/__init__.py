"""The libraries that WarpNet is timed against."""
