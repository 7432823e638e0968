"""Runs the CUDA sources on the CPU, under the real launchers. An instrument, never a backend.

Its fragment layouts agree with those of NVIDIA's CUTLASS 4.2.
"""
