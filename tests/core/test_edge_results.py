"""What users do with results and states, and the empty cases of the calls that are no attention."""

import copy
import pickle

import numpy as np
import pytest

import arrayattn as aa
from tests.calls import Call, random_call
from tests.compare import assert_close

EMPTY_SHAPES = [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)]


@pytest.mark.libraries("numpy", "torch", "mlx", "cupy", "torch_cuda", "torch_mps")
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_cloned_state_goes_on_like_the_original(portable, mechanism, clone):
    function, args, options = portable.bind(random_call(mechanism, causal=True))
    state = aa.DecodeState()
    aa.decode(function, state, *args, **options)
    outs = [aa.decode(function, x, *args, **options) for x in (clone(state), state)]
    assert_close(*map(portable.library.numpy, outs), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_shared_arrays_gradient_is_summed_in_float32(portable, dtype):
    # Past 2048, adding one changes no 16-bit number.
    q, v = np.ones((4096, 1, 1, 2)), np.ones((1, 1, 2))
    call = Call("softmax_attention", {"q": q, "k": v, "v": v}, cotangent=q)
    assert_close(portable.run(call, dtype)["grad_v"], 4096 * v, 0)


def test_a_pullback_takes_arithmetic_on_a_result_with_no_axes():
    u, k = np.random.default_rng(0).normal(size=(2, 5, 4))
    out, pullback = aa.vjp(aa.agf_orthogonality, u, k)
    assert_close(pullback(2 * out)[0], 2 * out * pullback(np.ones_like(out))[0], 1e-12)


@pytest.mark.parametrize("shape", EMPTY_SHAPES, ids=str)
def test_rope_and_the_penalty_with_an_empty_axis(portable, shape):
    x = np.ones(shape)
    assert portable.run(Call("rope", {"x": x}))["grad_x"].shape == shape
    found = portable.run(Call("agf_orthogonality", {"u": x, "k": x}))
    # With no tokens each Gram matrix is zero, and mean|I| = 1/4.
    assert_close(found["out"], np.full(shape[0], 0.5 if shape[2] == 0 else 0.0), 1e-6)
    assert found["grad_u"].shape == found["grad_k"].shape == shape


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_is_refused_by_name():
    x = np.ones((3, 3))
    with pytest.raises(TypeError, match=r"^v must be a plain .* not matrix"):
        aa.softmax_attention(x, x, np.matrix(x))


def test_the_constraint_keeps_large_values(library):
    # ν starts at 2·width + 2, and exp overflows float32 past 88.
    raw = np.array([130.0, 514.0, 30.0])
    dynamics = aa.constrain_dynamics(aa.Dynamics(*[library.array(raw, "float32")] * 7))
    assert_close(library.numpy(dynamics.nu), raw, 1e-7)
