"""Checkpoints with random weights in the shapes of real models, and tokenizers for them."""
