"""Runs ops on the CPU's compiled kernels, from csrc/cpu/. An op that has none is left to its NumPy definition."""
