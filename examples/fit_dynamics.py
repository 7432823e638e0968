"""Can RFA's Dynamics be fitted with NumPy alone?

A damped, randomly driven oscillator is observed through noise. Adam fits the dynamics so that
attention over the observations recovers the state, with gradients from `aa.vjp`.
"""

import numpy as np

import arrayattn as aa

FREQUENCY, DECAY = 0.8, 0.05
OPTIONS = {"causal": True, "window": (15, 0)}


def simulate(rng, batch, length):
    """The state and its observations as (batch, 1 head, length, real and imaginary part)."""
    state = rng.standard_normal((batch, 1, length, 2)).view(complex)
    transition = np.exp(-DECAY + 1j * FREQUENCY)
    for t in range(1, length):
        drive = np.sqrt(1 - abs(transition) ** 2) * state[:, :, t]
        state[:, :, t] = transition * state[:, :, t - 1] + drive
    state = state.view(float)
    return state, state + rng.standard_normal(state.shape)


def gradient(raw, state, seen):
    """The gradient of the mean squared error, pulled back through both calls."""
    dynamics, to_raw = aa.vjp(aa.constrain_dynamics, raw)
    estimate, to_inputs = aa.vjp(aa.rfa_attention, seen, seen, seen, dynamics, **OPTIONS)
    *_, d_dynamics = to_inputs(2 * (estimate - state) / state.size)
    (d_raw,) = to_raw(d_dynamics)
    return d_raw


def main(steps=300, batch=16, length=64):
    rng = np.random.default_rng(0)
    one = np.ones(1)
    start = aa.Dynamics(np.full((1, 1), 0.3), 0.3 * one, 0.1 * one, one, one, 6 * one, one)

    # Steps are taken on unconstrained numbers, so no variance can turn negative.
    raw = aa.unconstrain_dynamics(start)
    means, squares = ([np.zeros_like(field) for field in raw] for _ in range(2))
    for step in range(1, steps + 1):
        slopes = gradient(raw, *simulate(rng, batch, length))
        rate = 0.05 * (1 - step / steps) * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        for field, slope, mean, square in zip(raw, slopes, means, squares, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            field -= rate * mean / (np.sqrt(square) + 1e-8)
    fitted = aa.constrain_dynamics(raw)

    state, seen = simulate(rng, 64, length)
    estimates = {
        "the observations": seen,
        "RFA at the start": aa.rfa_attention(seen, seen, seen, start, **OPTIONS),
        "RFA once fitted": aa.rfa_attention(seen, seen, seen, fitted, **OPTIONS),
    }
    errors = {name: np.mean((estimate - state) ** 2) for name, estimate in estimates.items()}
    for name, error in errors.items():
        print(f"held-out squared error of {name}: {error:.3f}")
    print(f"frequency {fitted.omega.item():.3f} (true {FREQUENCY})")
    print(f"decay {fitted.mu.item():.3f} (true {DECAY})")
    return fitted, errors


if __name__ == "__main__":
    main()
