"""Sweeps over the schedules of kernels, their timings, and the fit of the GEMM cost model."""
