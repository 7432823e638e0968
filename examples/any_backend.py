"""Does one experiment give the same answer on every array library?

The experiment measures how far back each SC-RFA head looks. It names no library.
"""

import importlib

import numpy as np

import arrayattn as aa
from arrayattn import analysis

LIBRARIES = ("numpy", "torch", "mlx.core", "jax.numpy", "cupy")


def experiment(x):
    heads, _, width = x.shape
    dynamics = aa.rfa_dynamics(heads, width, like=x)
    path = aa.explain(aa.rfa_attention, x, x, x, dynamics, causal=True).path
    return path, analysis.rfa_heads(x, x, x, dynamics, causal=True).mean_lag.tolist()


def main(length=256):
    tokens = np.random.default_rng(0).standard_normal((4, length, 16), dtype=np.float32)
    print(f"{'library':<10} {'path':<9} mean attended lag of each head")
    results = {}
    for name in LIBRARIES:
        try:
            x = importlib.import_module(name).asarray(tokens)
        except (ImportError, RuntimeError) as error:  # not installed, or CuPy without a GPU
            print(f"{name:<10} unavailable ({type(error).__name__})")
            continue
        path, results[name] = experiment(x)
        print(f"{name:<10} {path:<9}", *(f"{lag:8.3f}" for lag in results[name]))
    return results


if __name__ == "__main__":
    main()
