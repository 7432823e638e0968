import numpy as np
import pytest

from arrayattn.analysis import principal_component_pursuit
from tests.compare import assert_close


def corrupted(shape, rank):
    """A low-rank matrix, and errors ten times its entries' size in 5% of the places."""
    rng = np.random.default_rng(0)
    low = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    errors = 10 * low.std() * rng.choice([-1, 1], shape)
    return low, np.where(rng.random(shape) < 0.05, errors, 0.0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_rank_ten_comes_back_from_gross_errors(library, dtype):
    low, sparse = corrupted((200, 200), 10)
    with library.using(dtype):
        found = principal_component_pursuit(library.array(low + sparse, dtype))
        assert_close(library.numpy(found.low_rank), low, 1e-5)
        assert_close(library.numpy(found.sparse), sparse, 1e-5)
    assert found.converged
    assert found.rank == 10
    assert found.iterations == len(found.residuals) == len(found.changes)


@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_any_shape_and_size_comes_back(shape, size):
    low, sparse = corrupted(shape, 2)
    found = principal_component_pursuit((low + sparse) * size)
    assert_close(found.low_rank / size, low, 1e-5)


def test_running_out_of_iterations_is_reported():
    matrix = sum(corrupted((40, 40), 2))
    found = principal_component_pursuit(matrix, max_iterations=3)
    assert not found.converged
    assert found.iterations == 3
    left = np.linalg.norm(matrix - found.low_rank - found.sparse) / np.linalg.norm(matrix)
    assert found.residuals[-1] == pytest.approx(left)


def test_a_small_residual_alone_is_not_convergence():
    # With a large penalty L + S meets M at once, long before either is right.
    matrix = sum(corrupted((40, 40), 2))
    found = principal_component_pursuit(matrix, mu=300.0, tolerance=1e-4, max_iterations=20)
    assert found.residuals[-1] < 1e-4
    assert not found.converged


def test_a_large_lam_leaves_nothing_sparse():
    matrix = sum(corrupted((20, 20), 2))
    found = principal_component_pursuit(matrix, lam=2.0)
    assert not found.sparse.any()
    assert_close(found.low_rank, matrix, 1e-6)


def test_zeros_split_into_zeros():
    found = principal_component_pursuit(np.zeros((3, 4)))
    assert (found.converged, found.rank) == (True, 0)
    assert not found.low_rank.any()
    assert not found.sparse.any()


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.ones((2, 3, 3)), {}, "one matrix"),
        (np.full((3, 3), np.inf), {}, "NaN or infinity"),
        (np.eye(3), {"lam": 0}, "lam"),
        (np.eye(3), {"mu": -1}, "mu"),
        (np.eye(3), {"tolerance": np.nan}, "tolerance"),
        (np.eye(3), {"max_iterations": 0}, "max_iterations"),
    ],
)
def test_bad_arguments_are_named(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        principal_component_pursuit(matrix, **options)
