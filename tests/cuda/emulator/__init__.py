"""Runs the CUDA sources on the CPU, under the real launchers. An instrument, never a backend."""
