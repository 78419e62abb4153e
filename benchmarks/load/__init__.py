"""Serving workloads, and the engines that the same workload code drives."""
