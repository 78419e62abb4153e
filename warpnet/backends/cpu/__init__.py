"""The NumPy backend, which defines what every op computes."""

from warpnet.backends.cpu.backend import CpuBackend

CPU = CpuBackend()
