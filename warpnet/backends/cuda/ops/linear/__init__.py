"""Products of matrices: GEMMs, and projections of a few rows by 16-bit or quantised weights."""
