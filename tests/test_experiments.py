"""The experiments' data generators and their Kalman filter are right."""

import numpy as np
import pytest

from examples.experiments import linear_system, listops

A = np.array([[0.9, -2.0], [1.0, -1.1]])


def test_transitions_match_van_loans_method():
    expm = pytest.importorskip("scipy.linalg").expm
    times = np.array([3.0, 3.001, 3.2, 8.0])
    moves, covariances = linear_system.transitions(times)
    generator = np.block([[-A, 0.25 * np.eye(2)], [np.zeros((2, 2)), A.T]])
    for gap, move, covariance in zip(np.diff(times), moves[1:], covariances[1:], strict=True):
        blocks = expm(generator * gap)
        np.testing.assert_allclose(move, blocks[2:, 2:].T, atol=1e-12)
        np.testing.assert_allclose(covariance, blocks[2:, 2:].T @ blocks[:2, 2:], atol=1e-12)


@pytest.mark.parametrize("case", linear_system.CASES)
def test_streams_have_the_stated_law(case):
    times, states, measurements, noise = linear_system.simulate(case, 20_000, seed=5)
    gaps = np.diff(times)
    assert gaps.mean() == pytest.approx(0.2, rel=0.03)
    assert gaps.std() == pytest.approx(0.2 if "irregular" in case else 0, abs=0.01)

    moves, covariances = linear_system.transitions(times)
    kicks = states[1:, :, None] - moves[1:] @ states[:-1, :, None]
    whitened = np.linalg.solve(np.linalg.cholesky(covariances[1:]), kicks)[..., 0]
    errors = (measurements - states)[1:] / np.sqrt(noise[1:, None])
    np.testing.assert_allclose(np.cov(np.hstack([whitened, errors]).T), np.eye(4), atol=0.04)
    assert set(noise) <= {1, 100}
    assert np.mean(noise > 1) == pytest.approx(0.05 if "outliers" in case else 0, abs=0.005)


def test_kalman_forecast_is_the_conditional_mean():
    expm = pytest.importorskip("scipy.linalg").expm
    times, _, measurements, _ = linear_system.simulate("irregular-clean", 12, seed=0)
    noise = np.linspace(0.5, 9, 12)
    spread = linear_system.stationary_covariance()

    def between(t, s):
        return expm(A * (t - s)) @ spread if t >= s else between(s, t).T

    joint = np.block([[between(t, s) for s in times] for t in times])
    observed = joint + np.diag(noise.repeat(2))
    expected = [np.zeros(2)] + [
        joint[n : n + 2, :n] @ np.linalg.solve(observed[:n, :n], measurements.ravel()[:n])
        for n in range(2, 24, 2)
    ]
    found = linear_system.kalman_forecast(times, measurements, noise)
    np.testing.assert_allclose(found, expected, atol=1e-10)


def value_of(source):
    """Evaluated from the text, with a stack."""
    stack = [[]]
    for token in source.split():
        if token.startswith("["):
            stack.append([token])
        elif token == "]":
            name, *values = stack.pop()
            assert 2 <= len(values) <= 10
            values.sort()
            middle = (values[(len(values) - 1) // 2] + values[len(values) // 2]) // 2
            results = {"[MIN": values[0], "[MAX": values[-1], "[MED": middle}
            stack[-1].append(sum(values) % 10 if name == "[SM" else results[name])
        else:
            stack[-1].append(int(token))
        assert len(stack) <= 10
    ((value,),) = stack
    return value


@pytest.mark.parametrize(("count", "shortest", "longest"), [(500, 16, 64), (5, 1500, 2000)])
def test_listops_are_distinct_and_rightly_labelled(count, shortest, longest):
    assert value_of("[MAX 2 [SM 7 8 ] [MED 9 0 ] ]") == 5
    found = listops.examples(count, shortest, longest)
    assert len(dict(found)) == count
    for source, value in found:
        assert shortest <= len(source.split()) <= longest
        assert value == value_of(source)


def test_listops_refuse_lengths_that_would_never_be_drawn():
    with pytest.raises(ValueError, match="shortest <= longest"):
        listops.examples(1, 64, 16)


def test_first_token_baseline_learns_from_training_data_alone():
    train = [("[MAX 1 9 ]", 9), ("[MAX 9 2 ]", 9), ("[MAX 1 2 ]", 2), ("[MIN 0 4 ]", 0)]
    test = [("[MAX 3 4 ]", 4), ("[MAX 4 0 ]", 4), ("[MAX 9 9 ]", 9), ("[MIN 0 1 ]", 0)]
    assert listops.first_token_accuracy(train, test) == 0.5
