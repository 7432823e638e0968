"""Which tiles of the query-key plane an engine visits. It is all NumPy, on the host."""
