"""`rope` and `agf_orthogonality`, on their kernel and in array operations."""

from fractions import Fraction

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import Call, random_call
from tests.compare import assert_close
from tests.packed_factors import ROWS, labels, packed_case

either_impl = pytest.mark.parametrize("impl", ["portable", "auto"])
on_a_cpu = pytest.mark.libraries("numpy", "torch")


@either_impl
def test_a_packed_penalty_is_the_mean_over_documents_that_are_not_all_padding(portable, impl):
    call, expected = packed_case("penalty")
    portable.check(call.but(impl=impl), expected=expected)


@either_impl
def test_a_packed_penalty_without_a_mask_and_with_fewer_queries(impl):
    u, k = 3 * np.random.default_rng(0).standard_normal((2, 2, 9, 4))
    found = aa.agf_orthogonality(u[:, 4:], k, segments=labels([(2, 4, 3)])[0], impl=impl)
    parts = [(u[:, :0], k[:, :2]), (u[:, 4:6], k[:, 2:6]), (u[:, 6:], k[:, 6:])]
    assert_close(found, np.mean([aa.agf_orthogonality(*x) for x in parts]), 1e-12)
    with pytest.raises(ValueError, match="length"):
        aa.agf_orthogonality(u, k[:, 4:], segments=np.zeros(5, int), impl=impl)


@on_a_cpu
@either_impl
@pytest.mark.parametrize("length", [3, 40, 300])  # the diagonal of UᵀU is below, around, above one
def test_the_penalty_against_the_matrix_products(portable, impl, length):
    u, k = 2 * np.random.default_rng(0).standard_normal((2, 2, 2, length, 12), np.float32)
    call = Call("agf_orthogonality", {"u": u, "k": k})
    portable.check(call.but(impl=impl), "float64", expected=call.reference())
    portable.check(call.but(impl=impl), expected=call.reference())


@either_impl
def test_orthogonal_factors_have_no_penalty_and_nan_is_no_number(impl):
    x = np.tile(200 * np.eye(8, dtype=np.float32), (3, 1, 1, 1))
    u, k = x.copy(), x.copy()
    u[1, 0, 2, 3] = k[2, 0, 2, 3] = np.nan
    np.testing.assert_array_equal(aa.agf_orthogonality(u, k, impl=impl), [0, np.nan, np.nan])


@on_a_cpu
@either_impl
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_rope_restarts_in_each_document(portable, impl, pairing):
    x = random_call("softmax", length=sum(ROWS[0]), width=6).args["q"]
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in ROWS])
    call = Call("rope", {"x": x}, {"pairing": pairing})
    expected = call.but(positions=positions).reference()
    portable.check(call.but(segments=labels(ROWS), impl=impl), expected=expected)


@either_impl
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-7), (np.float64, 1e-14)])
def test_rope_drops_only_whole_turns(impl, dtype, tolerance):
    positions = [
        0,
        1,
        -7,
        2**24 + 1,
        1_700_000_000_000_123,
        1_700_000_000_000_000_123,
        -(2**62) - 5,
    ]
    x = np.tile(np.array([1, 0], dtype), (len(positions), 1))
    angles = np.array([float(p * Fraction(1 / (2 * np.pi)) % 1) for p in positions]) * 2 * np.pi
    found = aa.rope(x, positions=np.array(positions), impl=impl)
    assert_close(found, np.stack([np.cos(angles), np.sin(angles)], axis=-1), tolerance)


@either_impl
@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_floating_positions_have_a_gradient(impl, pairing):
    torch = pytest.importorskip("torch")
    x = torch.tensor(random_call("softmax", length=3).args["q"], requires_grad=True)
    positions = torch.tensor([[0.0, 1.5, 2.25], [40.0, 7.5, -3.0]]).double().requires_grad_()

    def turned(x, positions):
        return aa.rope(x, positions=positions, pairing=pairing, impl=impl)

    assert torch.autograd.gradcheck(turned, (x, positions), fast_mode=True)
    assert torch.autograd.gradgradcheck(turned, (x, positions), fast_mode=True)


@pytest.mark.parametrize("function", [aa.rope, aa.agf_orthogonality])
def test_the_kernel_serves_numpy_torch_and_mlx_on_a_cpu(library, function):
    args = [library.array(np.ones((2, 4, 6)), "float32")] * (1 if function is aa.rope else 2)
    assert aa.explain(function, *args, impl="portable").path == "portable"
    if library.kernel == "cpu" and library.name != "jax":
        assert aa.explain(function, *args) == ("cpu", None)
    else:
        path, reason = aa.explain(function, *args)
        assert path == "portable"
        assert "asked for" not in reason
        with pytest.raises(aa.NoKernelError, match="kernel"):
            function(*args, impl="fused")
