"""Quantises a decoder as it loads."""
