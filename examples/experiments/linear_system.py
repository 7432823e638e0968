"""A noisy linear system, and the Kalman filter that knows it.

    python linear_system.py data/system                 writes the streams as CSV files
    python linear_system.py data/system runs/filter     scores forecasters trained on them

The state follows dx = A·x·dt + 0.5·dW and is measured with noise of deviation 1.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

A = np.array([[0.9, -2.0], [1.0, -1.1]])
DIFFUSION = 0.5
MEAN_GAP = 0.2
OUTLIER_SHARE, OUTLIER_DEVIATION = 0.05, 10.0

CASES = ("regular-clean", "regular-outliers", "irregular-clean", "irregular-outliers")
SPLITS = {"train": {"rows": 20_000, "seed": 0}, "test": {"rows": 10_000, "seed": 1}}


class Stream(NamedTuple):
    times: np.ndarray  # (rows,)
    states: np.ndarray  # (rows, 2)
    measurements: np.ndarray  # (rows, 2)
    noise: np.ndarray  # (rows,), each measurement's variance


def stationary_covariance() -> np.ndarray:
    """The P for which A·P + P·Aᵀ + DIFFUSION²·I = 0."""
    eye = np.eye(2)
    lyapunov = np.kron(A, eye) + np.kron(eye, A)
    return np.linalg.solve(lyapunov, -(DIFFUSION**2) * eye.ravel()).reshape(2, 2)


def transitions(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The exact step into each row, x ← F·x + N(0, Q). The first draws a stationary state."""
    rates, axes = np.linalg.eig(A)
    growth = np.exp(np.diff(times, prepend=times[0])[:, None, None] * rates)
    moves = ((axes * growth) @ np.linalg.inv(axes)).real
    moves[0] = 0
    spread = stationary_covariance()
    return moves, spread - moves @ spread @ moves.transpose(0, 2, 1)


def simulate(case: str, rows: int, seed: int) -> Stream:
    """Cases that share their times and seed differ in the outliers alone."""
    rng = np.random.default_rng(seed)
    irregular = case.startswith("irregular")
    times = np.cumsum(rng.exponential(MEAN_GAP, rows) if irregular else np.full(rows, MEAN_GAP))
    moves, covariances = transitions(times)
    states = (np.linalg.cholesky(covariances) @ rng.standard_normal((rows, 2, 1)))[..., 0]
    for row in range(1, rows):
        states[row] += moves[row] @ states[row - 1]
    outliers = rng.random(rows) < (OUTLIER_SHARE if case.endswith("outliers") else 0)
    deviation = np.where(outliers, OUTLIER_DEVIATION, 1.0)
    measurements = states + deviation[:, None] * rng.standard_normal((rows, 2))
    return Stream(times, states, measurements, deviation**2)


def kalman_forecast(times: np.ndarray, measurements: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The mean of each row's state, given the measurements before that row."""
    mean, covariance = np.zeros(2), np.zeros((2, 2))
    forecasts = np.empty_like(measurements)
    for row, (move, added) in enumerate(zip(*transitions(times), strict=True)):
        mean, covariance = move @ mean, move @ covariance @ move.T + added
        forecasts[row] = mean
        gain = covariance @ np.linalg.inv(covariance + noise[row] * np.eye(2))
        mean = mean + gain @ (measurements[row] - mean)
        covariance = covariance - gain @ covariance
    return forecasts


def reference_estimates(stream: Stream) -> dict[str, np.ndarray]:
    """Estimates of the states after the first, which take no training."""
    times, _, measurements, noise = stream
    return {
        "previous measurement": measurements[:-1],
        "the row's own measurement": measurements[1:],
        "Kalman": kalman_forecast(times, measurements, np.full_like(noise, noise.mean()))[1:],
        "Kalman, told the outliers": kalman_forecast(times, measurements, noise)[1:],
    }


def write(data: Path) -> None:
    data.mkdir(parents=True, exist_ok=True)
    for case in CASES:
        for split, size in SPLITS.items():
            stream = simulate(case, **size)
            table = np.column_stack([stream.times, stream.measurements])
            path = data / f"{case}-{split}.csv"
            np.savetxt(path, table, "%.9f", ",", header="time,x,y", comments="")


def score(data: Path, runs: Path) -> None:
    """Mean squared errors against the true state, which no model sees."""
    from matplotlib.figure import Figure

    from arrayattn import training

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for case, axes in zip(CASES, figure.subplots(1, len(CASES), sharey=True), strict=True):
        stream = simulate(case, **SPLITS["test"])
        estimates = reference_estimates(stream)
        for metrics in sorted(runs.glob(f"{case}/*/*/metrics.json")):
            model = training.load(metrics.parent)
            name = f"{model.settings.attention}, seed {model.settings.seed}"
            estimates[name] = model.predict(data / f"{case}-test.csv").values
        for name, estimate in estimates.items():
            error = np.mean((estimate - stream.states[1:]) ** 2)
            print(f"{case:20}{name:50}{error:.3f}")
            if "measurement" not in name:  # those are far off the scale
                axes.plot(error, name.partition(", seed")[0], "C0o", alpha=0.6)
        axes.set(title=case, xlabel="squared error")
        axes.grid(alpha=0.3)
    figure.savefig(runs / "errors.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of CSV files")
    parser.add_argument("runs", type=Path, nargs="?", help="a folder with a comparison a case")
    args = parser.parse_args()
    if args.runs:
        score(args.data, args.runs)
    else:
        write(args.data)
