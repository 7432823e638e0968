"""Runs GPU kernels on the CPU: what the CUDA and Metal emulators share.

Threads are fibers, in three orders, on poisoned memory between unreadable pages.
"""
