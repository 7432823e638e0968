"""The benchmarks. Modules whose names start with an underscore are their shared parts."""

import os

# The targets are stated for two threads. The libraries read these when they are first imported.
_threads = os.environ.setdefault("OMP_NUM_THREADS", "2")
for _name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(_name, _threads)
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it once, at import

# Where our kernels are held to AVX2, so is all that they are timed against.
if os.environ.get("ARRAYATTN_INSTRUCTION_SET") == "avx2":
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        OV_CPU_MAX_ISA="AVX2",
        OPENBLAS_CORETYPE="Haswell",
        NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
    )
