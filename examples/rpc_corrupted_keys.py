"""How far do gross errors in the keys move attention's output, with and without RPC?

The tokens lie near a subspace, and 5% of the keys' entries are corrupted. Nothing is trained.
One or two iterations of RPC damp the errors; more amplify them here. Principal component pursuit,
which RPC imitates, removes them.
"""

from functools import partial

import numpy as np

import arrayattn as aa
from arrayattn import analysis


def symmetric_softmax(k, v):
    return aa.softmax_attention(k, k, v)


def pursuit_then_softmax(k, v):
    return symmetric_softmax(analysis.principal_component_pursuit(k).low_rank, v)


def main(length=256, width=64, rank=4):
    rng = np.random.default_rng(0)
    clean = rng.standard_normal((length, rank)) @ rng.standard_normal((rank, width)) / rank**0.5
    errors = rng.choice([-10.0, 0.0, 10.0], clean.shape, p=[0.025, 0.95, 0.025])
    tokens = {"clean": clean, "corrupted": clean + errors}

    methods = {"softmax": symmetric_softmax}
    for n in (1, 2, 4, 6):
        methods[f"RPC, iterations={n}"] = partial(aa.rpc_attention, iterations=n)
    methods["pursuit, then softmax"] = pursuit_then_softmax

    print("relative change in the output when the keys are corrupted")
    changes = {}
    for name, attend in methods.items():
        before, after = (attend(keys, clean) for keys in tokens.values())
        changes[name] = np.linalg.norm(after - before) / np.linalg.norm(before)
        print(f"  {name:<22} {changes[name]:.3f}")
    return changes


if __name__ == "__main__":
    main()
