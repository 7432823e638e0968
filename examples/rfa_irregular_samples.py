"""What does RFA gain from knowing when each sample was taken?

A rotating signal is sampled at random times, with noise. RFA is given the frequency, and nothing
is trained. It smooths the samples once with their times, and once as if they were evenly spaced.
"""

import matplotlib.pyplot as plt
import numpy as np

import arrayattn as aa
from arrayattn import analysis
from arrayattn.analysis import plots

FREQUENCY, NOISE = 0.5, 0.4


def main(length=400, picture="rfa_irregular_samples.png"):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.exponential(1.0, length))
    truth = np.stack([np.cos(FREQUENCY * times), np.sin(FREQUENCY * times)], axis=-1)
    seen = truth + NOISE * rng.standard_normal(truth.shape)

    dynamics = aa.Dynamics(
        omega=np.array([[FREQUENCY]]), mu=0.002, sigma2=0.02, eta2=1.0, gamma2=1.0, nu=4.0, tau=1.0
    )
    call, window = (seen, seen, seen, dynamics), (20, 20)
    estimates = {
        "the samples": seen,
        "RFA, evenly spaced": aa.rfa_attention(*call, window=window),
        "RFA with times": aa.rfa_attention(*call, times=times, window=window),
    }
    errors = {name: np.mean((estimate - truth) ** 2) for name, estimate in estimates.items()}
    for name, error in errors.items():
        print(f"squared error of {name:<19} {error:.3f}")

    figure, (left, right) = plt.subplots(
        1, 2, figsize=(11, 3.2), width_ratios=(2, 1), layout="constrained"
    )
    shown = slice(60)
    smooth = np.linspace(0, times[shown][-1], 400)
    left.plot(smooth, np.cos(FREQUENCY * smooth), color="0.7", label="signal")
    for (name, estimate), marker in zip(estimates.items(), "x+.", strict=True):
        left.plot(times[shown], estimate[shown, 0], marker, label=name)
    left.set(xlabel="time", ylabel="first feature")
    left.legend(fontsize="small", ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    weights = analysis.attention_weights(aa.rfa_attention, *call, times=times, window=window)
    plots.weights(weights[shown, shown], ax=right)
    figure.savefig(picture, dpi=80)
    plt.close(figure)
    print(f"saved {picture}")
    return errors


if __name__ == "__main__":
    main()
