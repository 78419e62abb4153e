"""What every benchmark shares: cases, workers, clocks, shapes and stored results."""
