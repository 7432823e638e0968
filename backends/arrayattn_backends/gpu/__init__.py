"""What CUDA and Metal share: the recurrent engine's kernels, and the order of their launches."""
