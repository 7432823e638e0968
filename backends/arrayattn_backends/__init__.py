"""Adapters and compiled kernels for arrayattn. Nothing here is public."""
