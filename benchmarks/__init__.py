"""WarpNet timed against its peers. `python -m benchmarks` measures; `python -m benchmarks.report` writes it up."""
