"""The benchmarks. Modules whose names start with an underscore are their shared parts."""

import os

# The targets are stated for two threads. The libraries read these when they are first imported.
_threads = os.environ.setdefault("OMP_NUM_THREADS", "2")
for _name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(_name, _threads)
os.environ.setdefault("MLX_ENABLE_TF32", "0")
