"""The CUDA backend. Decisions are Python, tested without a GPU; arithmetic is the kernels in csrc/."""
