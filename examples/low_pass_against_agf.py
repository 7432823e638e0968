"""Does attention smooth the tokens away, and does AGF have to?

One fixed matrix is applied again and again to random tokens. Softmax attention, A, makes them all
alike, and so does AGF with positive coefficients. With negative coefficients they stay apart, both
in AGF and in a polynomial of A itself.
"""

import matplotlib.pyplot as plt
import numpy as np

import arrayattn as aa
from arrayattn import analysis
from arrayattn.analysis import plots

THETAS = {"AGF, θ = (0.5, 0.5)": np.array([0.5, 0.5]), "AGF, θ = (1, −2)": np.array([1.0, -2.0])}


def main(length=128, depth=8, picture="low_pass_against_agf.png"):
    rng = np.random.default_rng(0)
    q, s, k, tokens = rng.standard_normal((4, length, 16))
    matrices = {"softmax": analysis.attention_weights(aa.softmax_attention, q, k, tokens)}
    for name, theta in THETAS.items():
        matrices[name] = analysis.attention_weights(aa.agf_attention, q, s, k, tokens, theta)
    powers = (np.linalg.matrix_power(-0.8 * matrices["softmax"], n) for n in range(40))
    matrices["Σ (−0.8)ⁿ·Aⁿ"] = sum(powers)

    weights = np.stack(list(matrices.values()))
    states = [np.linalg.matrix_power(weights, n) @ tokens for n in range(depth + 1)]
    shares = dict(zip(matrices, analysis.high_frequency_share(states[-1]), strict=True))
    print(f"share of the signal above frequency zero after {depth} layers")
    for name, share in shares.items():
        print(f"  {name:<20} {share:.3f}")

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    axes[0].set_prop_cycle(color=["tab:orange", "tab:green"])
    curves = analysis.agf_polynomial(np.stack(list(THETAS.values())))
    plots.polynomial(curves, labels=list(THETAS), ax=axes[0])
    plots.frequency_response(analysis.frequency_response(weights), labels=[*matrices], ax=axes[1])
    plots.token_similarity(analysis.token_similarity(states), labels=[*matrices], ax=axes[2])
    axes[1].get_legend().remove()
    figure.savefig(picture, dpi=80)
    plt.close(figure)
    print(f"saved {picture}")
    return shares


if __name__ == "__main__":
    main()
