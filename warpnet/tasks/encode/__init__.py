"""Texts or images to vectors, scores and labels: one forward pass for each batch."""
