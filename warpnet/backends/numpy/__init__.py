"""The NumPy backend, which defines what every op computes."""

from warpnet.backends.numpy.backend import CpuBackend

CPU = CpuBackend()
