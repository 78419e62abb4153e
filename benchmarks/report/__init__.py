"""Tables and plots of the results. `python -m benchmarks.report` writes them into the docs."""
